"""Recording an episode."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class FirstEpisodeVideo(gym.Wrapper):
    """Writes each frame to an MP4 file at once. Gymnasium's RecordVideo keeps all in memory."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        super().__init__(env)
        try:
            from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter
        except ImportError as error:
            raise ValueError(
                "a video needs the `video` extra: pip install '.[video]' in a clone"
            ) from error
        self._writer_class = FFMPEG_VideoWriter
        self._path = path.absolute()  # ffmpeg takes "-a.mp4" for an option, "a:b.mp4" for a URL.
        self._writer: Any = None
        self._recording = True

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._finish()
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._recording:
            self._add(self._frame())
        return super().step(action)

    def close(self) -> None:
        self._finish()
        super().close()

    def _frame(self) -> np.ndarray:
        try:
            frame: Any = self.render()
        except Exception as error:
            raise ValueError(f"the env cannot draw a video: {error!r}") from error
        if not isinstance(frame, np.ndarray):
            raise ValueError("the env cannot draw a video: it renders no rgb_array")
        return frame

    def _add(self, frame: np.ndarray) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(exist_ok=False)  # ffmpeg would overwrite, and can fail in silence.
            fps = self.metadata.get("render_fps") or 30
            self._writer = self._writer_class(str(self._path), frame.shape[1::-1], fps)
        self._writer.write_frame(frame)

    def _finish(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer, self._recording = None, False
