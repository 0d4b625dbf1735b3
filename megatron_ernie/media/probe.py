"""What a file holds, found with as little decoding as its format allows."""

from megatron_ernie.errors import UserError
from megatron_ernie.media.container import opened
from megatron_ernie.media.file import SUFFIXES, Header, MediaFile, modality_of
from megatron_ernie.media.image import probe_image
from megatron_ernie.media.sound import probe_sound
from megatron_ernie.media.video import probe_video, video_stream

__all__ = ["Header", "probe"]


def probe(file: MediaFile) -> Header:
    """An animated image is a video, and a video file without a picture is sound."""
    modality = modality_of(file.name)
    if modality is None:
        known = "; ".join(f"{modality}: .{suffixes.replace(' ', ' .')}" for modality, suffixes in SUFFIXES.items())
        raise UserError(f"{file} is not in a known format of media. Convert it to one of these ({known}).")
    if modality == "image":
        return probe_image(file)
    with opened(file) as container:
        if modality == "video" and (stream := video_stream(container)):
            return probe_video(file, container, stream)
        return probe_sound(file, container)
