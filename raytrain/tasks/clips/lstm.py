"""Plain stacked LSTM cells, a step at a time, so that decoding and export can follow them."""

import torch
from torch import Tensor, nn

from raytrain.tasks.layers import trunc_normal_init


class Lstm(nn.Module):
    """Its state is N x layers x 2 x hidden: h and c of each layer."""

    def __init__(self, inputs: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.of_inputs = nn.ModuleList(nn.Linear(hidden if layer else inputs, 4 * hidden) for layer in range(layers))
        self.of_states = nn.ModuleList(nn.Linear(hidden, 4 * hidden, bias=False) for _ in range(layers))
        for layer in self.of_inputs:
            nn.init.zeros_(layer.get_parameter("bias"))

    def starting_with(self, vectors: Tensor) -> Tensor:
        """A state whose h and c are these vectors in every layer."""
        return vectors.float()[:, None, None].expand(-1, len(self.of_inputs), 2, -1)

    def forward(self, steps: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """N x T x inputs become the top layer's N x T x hidden outputs, and the last state."""
        state = self.starting_with(steps.new_zeros(steps.shape[0], self.hidden)) if state is None else state
        final_states = []
        for of_inputs, of_states, layer_state in zip(self.of_inputs, self.of_states, state.unbind(1), strict=True):
            output, cell = layer_state.unbind(1)
            outputs = []
            for projected in of_inputs(steps).unbind(1):  # all steps in one product
                input_gate, forget_gate, candidate, output_gate = (projected + of_states(output)).float().chunk(4, 1)
                cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
                output = output_gate.sigmoid() * cell.tanh()
                outputs.append(output)
            steps = torch.stack(outputs, 1)
            final_states.append(torch.stack([output, cell], 1))
        return steps, torch.stack(final_states, 1)


def projection(inputs: int, outputs: int, always: bool = False) -> nn.Module:
    """LRCN's linear layer, which is left out where the widths agree."""
    if inputs == outputs and not always:
        return nn.Identity()
    return trunc_normal_init(nn.Linear(inputs, outputs), 0.05, bias=0.1)
