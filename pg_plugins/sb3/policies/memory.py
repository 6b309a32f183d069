"""Recurrent policies: sb3-contrib's, trained on whole batched sequences, and their GRU siblings."""

from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from sb3_contrib.common.recurrent.policies import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from pg_plugins.functional.sequences import Sequences
from pg_plugins.sb3.policies.simple import renew_optimizer

States = tuple[Tensor, ...]
# How the rows of the call in progress follow each other. With None, each is a step by itself.
CURRENT_SEQUENCES: ContextVar[Sequences | None] = ContextVar("sequences", default=None)


class WithStatePerRow:
    """A recurrent policy that can be given each row's own state, in place of padded sequences."""

    def _process_sequence(
        self: Any, features: Tensor, states: States, episode_starts: Tensor, lstm: nn.RNNBase
    ) -> tuple[Tensor, States]:
        inherited = super()._process_sequence  # type: ignore[misc]
        if len(features) != states[0].shape[1]:  # padded sequences, as sb3-contrib passes them
            return inherited(features, states, episode_starts, lstm)
        stock = inherited is RecurrentActorCriticPolicy._process_sequence
        layer = lstm if stock else partial(_through, inherited, lstm)
        kept = 1 - episode_starts.reshape(-1, 1)
        states = tuple((state * kept).contiguous() for state in states)
        # cuDNN has no backward pass in evaluation mode, which is where TRPO differentiates.
        avoid_cudnn = features.is_cuda and not lstm.training and torch.is_grad_enabled()
        with torch.backends.cudnn.flags(enabled=False) if avoid_cudnn else nullcontext():
            if (sequences := CURRENT_SEQUENCES.get()) is None:
                outputs, states = layer(features[None], states)
                return outputs[0], states
            return sequences.run(lambda *inputs: layer(*inputs)[0], features, states), states

    def make_features_extractor(self) -> Any:
        extractor = super().make_features_extractor()  # type: ignore[misc]
        extractor._features_dim = int(extractor.features_dim)  # Torch's LSTM refuses NumPy's ints.
        return extractor

    def _get_constructor_parameters(self: Any) -> dict[str, Any]:
        layers, _, size = self.lstm_hidden_state_shape
        own = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm")}
        own |= {"n_lstm_layers": layers, "lstm_hidden_size": size, "lstm_kwargs": self.lstm_kwargs}
        return super()._get_constructor_parameters() | own  # type: ignore[misc]


Remembering = WithStatePerRow  # Policies that version 0.1.0 pickled name it so.


def _through(
    process: Any, lstm: nn.RNNBase, steps: Tensor, states: States
) -> tuple[Tensor, States]:
    """Time-first sequences, through a subclass's own `_process_sequence`."""
    rows = steps.transpose(0, 1).flatten(0, 1)
    outputs, states = process(rows, states, rows.new_zeros(len(rows)), lstm)
    return outputs.unflatten(0, (-1, len(steps))).transpose(0, 1), states


class PairedGRU(nn.GRU):
    """A GRU that takes and gives a pair of states, as an LSTM does. The second is not used."""

    def forward(self, steps: Tensor, states: States) -> tuple[Tensor, States]:  # type: ignore[override]
        outputs, hidden = super().forward(steps, states[0])
        return outputs, (hidden, states[1])


class MlpGruPolicy(RecurrentActorCriticPolicy):
    """`MlpLstmPolicy`, with the same arguments, and GRUs in the LSTMs' places."""

    def __init__(
        self, observation_space: Any, action_space: Any, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        for name in ("lstm_actor", "lstm_critic"):
            if (lstm := getattr(self, name)) is not None:
                sizes = lstm.input_size, lstm.hidden_size, lstm.num_layers
                setattr(self, name, PairedGRU(*sizes, **self.lstm_kwargs))
        renew_optimizer(self, lr_schedule)


class CnnGruPolicy(MlpGruPolicy, RecurrentActorCriticCnnPolicy):
    """`CnnLstmPolicy`, with GRUs."""


class MultiInputGruPolicy(MlpGruPolicy, RecurrentMultiInputActorCriticPolicy):
    """`MultiInputLstmPolicy`, with GRUs."""


RECURRENT_POLICIES: dict[str, type[BasePolicy]] = {
    "MlpLstmPolicy": RecurrentActorCriticPolicy,
    "CnnLstmPolicy": RecurrentActorCriticCnnPolicy,
    "MultiInputLstmPolicy": RecurrentMultiInputActorCriticPolicy,
    "MlpGruPolicy": MlpGruPolicy,
    "CnnGruPolicy": CnnGruPolicy,
    "MultiInputGruPolicy": MultiInputGruPolicy,
}
