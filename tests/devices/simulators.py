"""Small envs whose tensors live on a device, and which never wait for it."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

ENVS = 3


def _outcome(time, place):
    """Env 0 terminates at step 3. A time limit of 4 ends the others' episodes."""
    terminated = (time == 3) & (torch.arange(ENVS, device=time.device) == 0)
    return torch.stack([time / 4, place], -1), place.cos(), terminated, time == 4


class Simulator(VectorEnv):
    """Actions move a point. Like many simulators, it reuses the tensors that it returns.

    At step `spoiled[1]`, env 1 gives NaN for the quantity `spoiled[0]`.
    """

    def __init__(self, device, mode="NextStep", actions=None, is_dict=False, spoiled=(None, 0)):
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.num_envs, self.device, self.mode = ENVS, device, mode
        self.is_dict, self.spoiled, self.steps = is_dict, spoiled, 0
        box, image = spaces.Box(-99, 99, (2,)), spaces.Box(0, 255, (37, 36, 2), np.uint8)
        parts = spaces.Dict(x=box, t=spaces.Discrete(5), image=image)
        self.single_observation_space = parts if is_dict else box
        self.single_action_space = actions or spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, ENVS)
        self.action_space = batch_space(self.single_action_space, ENVS)
        self.time, self.place = torch.zeros(2, ENVS, device=device)
        self.shown = torch.zeros(ENVS, 2, device=device)

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"] if options else [True] * ENVS
        self._restart(torch.as_tensor(mask, device=self.device))
        self.over = torch.zeros(ENVS, dtype=torch.bool, device=self.device)
        return self._show(), {}

    def step(self, actions):
        assert actions.device.type == self.device
        self.steps, self.time = self.steps + 1, self.time + 1
        self.place = self.place + actions.reshape(ENVS, -1).sum(-1)
        if self.mode == "NextStep":
            self._restart(self.over)
        seen, reward, terminated, truncated = _outcome(self.time, self.place)
        self.over, info = terminated | truncated, {}
        if self.mode == "SameStep":
            info = {"final_obs": self._observation(seen), "_final_obs": self.over}
            self._restart(self.over)
        observation = self._show()
        if self.steps == self.spoiled[1]:
            {"observation": self.shown, "reward": reward}[self.spoiled[0]][1].fill_(torch.nan)
        return observation, reward, terminated, truncated, info

    def _restart(self, mask):
        self.time, self.place = self.time.where(~mask, 0), self.place.where(~mask, 0)

    def _show(self):
        return self._observation(self.shown.copy_(_outcome(self.time, self.place)[0]))

    def _observation(self, seen):
        if not self.is_dict:
            return seen
        pixels = torch.arange(37 * 36 * 2, device=self.device) * self.time[:, None] % 251
        return {"x": seen, "t": self.time.long(), "image": pixels.byte().reshape(ENVS, 37, 36, 2)}


class Reporting(Simulator):
    """Its infos have a success flag and episode statistics of their own."""

    def step(self, actions):
        *results, info = super().step(actions)
        episode = {"r": self.place * 2, "l": self.time * 10}
        own = {"episode": episode, "_episode": self.over, "is_success": self.place > 3}
        return *results, info | own


class TorchRLSimulator(EnvBase):
    """The same task as a TorchRL env. A `native` one resets itself, as Isaac Lab's can."""

    def __init__(self, device, native=False):
        super().__init__(device=torch.empty(0, device=device).device, batch_size=[ENVS])
        self._torchrl_native_autoreset = native
        flag = Categorical(2, (ENVS, 1), dtype=torch.bool)
        self.observation_spec = Composite(observation=Unbounded((ENVS, 2)), shape=[ENVS])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (ENVS, 1)), Unbounded((ENVS, 1))
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[ENVS])
        self.time, self.place = torch.zeros(2, ENVS, device=device)

    def _reset(self, tensordict):
        is_partial = tensordict is not None and "_reset" in tensordict
        kept = ~tensordict["_reset"][:, 0] if is_partial else 0
        self.time, self.place = self.time * kept, self.place * kept
        return TensorDict({"observation": _outcome(self.time, self.place)[0]}, [ENVS], self.device)

    def _step(self, tensordict):
        self.time, self.place = self.time + 1, self.place + tensordict["action"][:, 0]
        seen, *numbers = _outcome(self.time, self.place)
        outcome = dict(zip(("reward", "terminated", "truncated"), numbers, strict=True))
        outcome = {key: x[:, None] for key, x in outcome.items()}
        done = outcome["terminated"] | outcome["truncated"]
        if self._torchrl_native_autoreset:
            seen = self._reset({"_reset": done})["observation"]
        return TensorDict({"observation": seen, "done": done, **outcome}, [ENVS], self.device)

    def _set_seed(self, seed):
        """Nothing here is random."""
