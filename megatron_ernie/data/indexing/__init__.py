"""What is stored about data, in the cache or in a prepared folder.

Raw data takes two passes. The first needs no tokenizer: it finds flaws, and names the content by digests. Its results
stand while stamps.py finds the files untouched. The second makes the index, which those digests name.

                first pass    index                 when a batch needs it
    text        survey.py     text.py, shard.py
    media       catalog.py    media.py              encoded.py

A prepared folder holds both indexes and the encoded media. preparing.py writes one, prepared.py opens it, and
sources.py lists several.
"""
