"""Video files, through PyAV."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from PIL import Image

from raytrain.data.decoders import MAX_PIXELS
from raytrain.storage import Place

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
_USUAL_RATE = Fraction(25)
# A playlist under a video's name must not make the decoder open other files or addresses.
_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf", "protocol_whitelist": "none"}


class Unreadable(ValueError):
    pass


class Video:
    def __init__(self, container: Any) -> None:
        if not container.streams.video:
            raise Unreadable("it holds no video")
        self._container, self._stream = container, container.streams.video[0]
        self.rate: Fraction = self._stream.average_rate or _USUAL_RATE
        self.pixels: int = self._stream.width * self._stream.height
        if self.pixels > MAX_PIXELS:
            raise Unreadable(f"its frames have more than {MAX_PIXELS:,} pixels")

    def images(self) -> Iterator[Image.Image]:
        """Every frame, upright."""
        count = 0
        with _as_unreadable():
            for packet in self._container.demux(self._stream):
                count += packet.size > 0
                for frame in packet.decode():
                    yield frame.to_image().rotate(frame.rotation, expand=True)
        self._refuse_if_cut(count)

    def _refuse_if_cut(self, packets: int) -> None:
        # Headers often count a few frames that were dropped in recording.
        if not packets or packets < 0.9 * self._stream.frames - 2:
            raise Unreadable(f"it is cut short: {packets} of its {self._stream.frames or 'stated'} frames are there")


@contextlib.contextmanager
def opened(file: Place) -> Iterator[Video]:
    import av

    with contextlib.ExitStack() as stack:
        with _as_unreadable():
            container = stack.enter_context(av.open(stack.enter_context(file.open()), "r", options=_OPTIONS))
        yield Video(container)


@contextlib.contextmanager
def writing(file: Place, rate: Fraction) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that appends a frame to an H.264 file."""
    import av

    options = {"movflags": "frag_keyframe+empty_moov"}  # so that nothing is rewritten, which object storage cannot do
    with file.writing(durable=False) as opened, av.open(opened, "w", "mp4", options=options) as container:
        stream = container.add_stream("h264", rate.limit_denominator(1001), {"preset": "veryfast"})

        def append(image: Image.Image) -> None:
            if not stream.codec_context.is_open:
                stream.width, stream.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))

        yield append
        container.mux(stream.encode())


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"not a readable video ({error.strerror or error})") from None
