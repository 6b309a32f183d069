"""Recording an episode."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class FirstEpisodeVideo(VecEnvWrapper):
    """Writes each frame to an MP4 file at once. SB3's VecVideoRecorder keeps all in memory."""

    def __init__(self, env: VecEnv, path: Path) -> None:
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

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: Any) -> None:
        if self._recording:
            self._add(self._frame())
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        _, _, _, infos = result = self.venv.step_wait()
        if "episode" in infos[0]:  # Not `done`, which a lost life sets too.
            self.close()
        return result

    def close(self) -> None:
        """Finish the file. The env is left for its owner to close."""
        if self._writer is not None:
            self._writer.close()
        self._writer, self._recording = None, False

    def _frame(self) -> np.ndarray:
        try:
            [frame] = self.env_method("render", indices=[0])
        except Exception as error:
            raise ValueError(f"the env cannot draw a video: {error!r}") from error
        if not isinstance(frame, np.ndarray):
            raise ValueError("the env cannot draw a video: it renders no rgb_array")
        return frame

    def _add(self, frame: np.ndarray) -> None:
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(exist_ok=False)  # ffmpeg would overwrite, and can fail in silence.
            fps = self.get_attr("metadata")[0].get("render_fps") or 30
            self._writer = self._writer_class(str(self._path), frame.shape[1::-1], fps)
        self._writer.write_frame(frame)
