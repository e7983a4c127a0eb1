"""Video files, through PyAV."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import IO, Any

import numpy as np
from PIL import Image

from raytrain.data.decoders import MAX_PIXELS
from raytrain.storage import StoragePath

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
_FRAMES_THAT_MAY_BE_EMPTY = 3  # some encoders end with packets that show nothing
_DEFAULT_FPS, _TICK = Fraction(25), Fraction(1, 90_000)
# A playlist under a video's name must not make the decoder open other files or addresses.
_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf", "protocol_whitelist": "none"}


class Unreadable(ValueError):
    pass


class Video:
    def __init__(self, container: Any) -> None:
        if not container.streams.video:
            raise Unreadable("it holds no video")
        self._container, self._stream = container, container.streams.video[0]
        self.rate: Fraction = self._stream.average_rate or _DEFAULT_FPS
        self.pixels: int = self._stream.width * self._stream.height
        if self.pixels > MAX_PIXELS:
            raise Unreadable(f"its frames have more than {MAX_PIXELS:,} pixels")

    def images(self) -> Iterator[Image.Image]:
        """Every frame, upright."""
        return (image for _, image in self.timed_images())

    def timed_images(self) -> Iterator[tuple[float | None, Image.Image]]:
        """Each with the second at which it shows, if the file says."""
        count = 0
        with _as_unreadable():
            for packet in self._container.demux(self._stream):
                count += packet.size > 0
                for frame in packet.decode():
                    yield frame.time, frame.to_image().rotate(frame.rotation, expand=True)
        self._refuse_if_cut(count)

    def count(self) -> int:
        """The frames, from the packets alone."""
        with _as_unreadable():
            count = sum(packet.size > 0 and not packet.is_discard for packet in self._container.demux(self._stream))
        self._refuse_if_cut(count)
        return count

    def frames(self, numbers: Collection[int], size: tuple[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        """Those frames, upright and resized. A number is an index in display order, whatever the frame rate."""
        from av.video.reformatter import VideoReformatter

        waiting = sorted(numbers, reverse=True)
        reformatter, last = VideoReformatter(), None

        def pixels(frame: Any) -> np.ndarray:
            quarter_turns = round(frame.rotation / 90)
            height, width = size[::-1] if quarter_turns % 2 else size
            return np.rot90(reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray(), quarter_turns)

        with _as_unreadable():
            for last in self._decoded(waiting):
                if last[0] == waiting[-1]:
                    yield waiting.pop(), pixels(last[1])
                if not waiting:
                    return
        if last is None or waiting[0] > last[0] + _FRAMES_THAT_MAY_BE_EMPTY:
            raise Unreadable(f"its frame {waiting[0]} cannot be decoded")
        yield from ((number, pixels(last[1])) for number in waiting)

    def _decoded(self, waiting: list[int]) -> Iterator[tuple[int, Any]]:
        """Numbered frames. What lies before the last key frame before the next of `waiting` is not decoded."""
        codec = self._stream.codec_context
        codec.thread_count = 1  # files are decoded side by side
        may_skip = not codec.has_b_frames
        held: list[Any] = []
        number = packets_read = 0
        for packet in self._container.demux(self._stream):
            # Where frames are stored out of order, a key frame's number cannot be told without decoding.
            if may_skip and packet.is_keyframe and not packet.is_discard:
                held, number = [], packets_read
            held.append(packet)
            packets_read += packet.size > 0 and not packet.is_discard
            if packets_read > waiting[-1] or not packet.size or not may_skip:
                for frame in (frame for held_packet in held for frame in held_packet.decode()):
                    yield number, frame
                    number += 1
                held = []

    def _refuse_if_cut(self, packets: int) -> None:
        # Headers often count a few frames that were dropped in recording.
        if not packets or packets < 0.9 * self._stream.frames - 2:
            raise Unreadable(f"it is cut short: {packets} of its {self._stream.frames or 'stated'} frames are there")


@contextlib.contextmanager
def opened(file: StoragePath | IO[bytes]) -> Iterator[Video]:
    import av

    with contextlib.ExitStack() as stack:
        with _as_unreadable():
            source = stack.enter_context(file.open()) if isinstance(file, StoragePath) else file
            container = stack.enter_context(av.open(source, "r", options=_OPTIONS))
        yield Video(container)


@contextlib.contextmanager
def writing(file: StoragePath, rate: Fraction) -> Iterator[Callable[..., None]]:
    """Gives a function that appends a frame to an H.264 file: at its second, since phones vary the rate, or else at
    `rate`. The first frame is at 0."""
    import av

    options = {"movflags": "frag_keyframe+empty_moov"}  # so that nothing is rewritten, which object storage cannot do
    with file.writing(durable=False) as opened, av.open(opened, "w", "mp4", options=options) as container:
        # Reordered frames would delay the first one, which a fragmented file has no edit list to undo.
        stream = container.add_stream("h264", rate.limit_denominator(1001), {"preset": "veryfast", "bf": "0"})
        stream.time_base = stream.codec_context.time_base = _TICK
        start, last_tick = 0.0, 0

        def append(image: Image.Image, second: float | None = None) -> None:
            nonlocal start, last_tick
            if not stream.codec_context.is_open:
                stream.width, stream.height = (side + side % 2 for side in image.size)
                start = second or 0.0
            else:
                tick = 0 if second is None else round((second - start) / _TICK)
                last_tick = tick if tick > last_tick else last_tick + max(1, round(1 / rate / _TICK))
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = last_tick, _TICK
            container.mux(stream.encode(frame))

        yield append
        container.mux(stream.encode())


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"not a readable video ({error.strerror or error})") from None
