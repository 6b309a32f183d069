"""ONNX export of a policy, by the recipe in Stable-Baselines3's manual."""

import io
import warnings

import onnxruntime
import torch


class Deterministic(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observations):
        return self.policy(observations, deterministic=True)


def through_onnx(policy, observations):
    """The actions that the exported policy gives, though it was exported on other observations."""
    example, file = torch.zeros(observations.shape), io.BytesIO()
    # The other exporter cannot follow torch's validation of a distribution, even in stock SB3.
    with warnings.catch_warnings(action="ignore"):  # That it is the older one, and that it traces.
        torch.onnx.export(Deterministic(policy), (example,), file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: observations})[0]
