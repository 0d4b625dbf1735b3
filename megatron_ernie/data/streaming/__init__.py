"""From the indexes to batches. Nothing here has state: a sample follows from its number and the seed.

indexed.py      where to begin: makes the streams of a corpus
mixture.py      which classes a stage trains on, and their shares
classes.py      a class's table of documents and their lengths, which plan.py works out
text_tape.py    text as an endless tape of epochs, which can be cut anywhere
media_tape.py   a class of media as such a tape, of whole documents
windows.py      stretches of those tapes, packed into sequences by bins.py
documents.py    fetches the media of the packed documents, which compose.py turns into parts
stream.py       sample numbers in, a batch out
"""
