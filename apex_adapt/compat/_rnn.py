"""`apex.RNN`: stacks of recurrent cells, mLSTM among them, that keep their state between calls."""

from __future__ import annotations

import math
from typing import Any, Callable, List, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

State = List[Tensor]  # h, and then c if the cell has one


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    i, f, g, o = (from_input + from_hidden).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    n = (xn + (xr + hr).sigmoid() * hn).tanh()
    return [n + (xz + hz).sigmoid() * (state[0] - n)]


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return [(from_input + from_hidden).relu()]


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return [(from_input + from_hidden).tanh()]


class _Cell(NamedTuple):
    step: Callable[[Tensor, Tensor, State], State]
    gates: int
    has_memory: bool = False
    multiplicative: bool = False


class _Layer(nn.Module):
    """One cell, run over a whole sequence."""

    w_ih: Tensor
    w_hh: Tensor
    w_ho: Tensor | None
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_mih: Tensor
    w_mhh: Tensor

    def __init__(self, cell: _Cell, inputs: int, hidden: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.cell, self.input_size = cell, inputs
        self.hidden_size, self.output_size = hidden, outputs
        gates = cell.gates * hidden
        shapes = {
            "w_ih": (gates, inputs),
            "w_hh": (gates, outputs),
            "w_ho": (outputs, hidden) if outputs != hidden else None,
            "b_ih": (gates,) if bias else None,
            "b_hh": (gates,) if bias else None,
            "w_mih": (outputs, inputs) if cell.multiplicative else None,
            "w_mhh": (outputs, outputs) if cell.multiplicative else None,
        }
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)) if shape else None)
        self._widths = [outputs, hidden] if cell.has_memory else [outputs]
        self.hidden: list[Any] = [None] * len(self._widths)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for param in self.parameters():
            nn.init.uniform_(param, -bound, bound)

    def init_hidden(self, bsz: int) -> None:
        if self.hidden[0] is None or len(self.hidden[0]) != bsz:
            self.reset_hidden(bsz)

    def reset_hidden(self, bsz: int) -> None:
        self.hidden = [next(self.parameters()).new_zeros(bsz, width) for width in self._widths]

    def detach_hidden(self) -> None:
        if self.hidden[0] is None:
            raise RuntimeError(
                "there is no state to detach yet. Call init_hidden or forward first."
            )
        self.hidden = [x.detach() for x in self.hidden]

    def forward(self, input: Tensor) -> list[State]:
        """The state after each step. What depends only on the input is one product for them all."""
        self.init_hidden(input.shape[1])
        from_inputs = F.linear(input, self.w_ih, self.b_ih)
        factors = F.linear(input, self.w_mih).unbind() if self.cell.multiplicative else None
        states, state = [], self.hidden
        for time, from_input in enumerate(from_inputs.unbind()):
            h = state[0] if factors is None else factors[time] * F.linear(state[0], self.w_mhh)
            state = self.cell.step(from_input, F.linear(h, self.w_hh, self.b_hh), state)
            if self.w_ho is not None:
                state[0] = F.linear(state[0], self.w_ho)
            states.append(state)
        self.hidden = list(state)
        return states

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Takes the state along in `.to`, `.half` and their like."""
        self.hidden = [None if x is None else fn(x) for x in self.hidden]
        return super()._apply(fn, recurse)


class _Stateful(nn.Module):
    """Hands the calls that manage the state on to `rnns`."""

    rnns: Any

    def init_hidden(self, bsz: int) -> None:
        """Zeroes the state, unless there is one for this batch size."""
        for rnn in self.rnns:
            rnn.init_hidden(bsz)

    def reset_hidden(self, bsz: int) -> None:
        """Zeroes the state."""
        for rnn in self.rnns:
            rnn.reset_hidden(bsz)

    init_inference = reset_hidden

    def detach_hidden(self) -> None:
        """Cuts the state from its graph, so that the next backward pass ends there."""
        for rnn in self.rnns:
            rnn.detach_hidden()

    def reset_parameters(self) -> None:
        for rnn in self.rnns:
            rnn.reset_parameters()


class stackedRNN(_Stateful):
    def __init__(self, layers: list[_Layer], batch_first: bool, dropout: float) -> None:
        super().__init__()
        self.rnns = nn.ModuleList(layers)
        self.nLayers, self.batch_first, self.dropout = len(layers), batch_first, dropout

    def forward(
        self, input: Tensor, collect_hidden: bool = False, reverse: bool = False
    ) -> tuple[Tensor, list[Any]]:
        """Returns the output, and the last states as lists [h or c][layer].

        With `collect_hidden` it returns all the states, as [h or c][time][layer]. With `reverse` it
        runs from the last step to the first, but returns everything in the input's order.
        """
        width, time = self.rnns[0].input_size, int(self.batch_first)
        if input.dim() != 3 or input.shape[2] != width or input.shape[time] == 0:
            layout = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"input must be [{layout}, {width}], with at least one step, but has shape "
                f"{tuple(input.shape)}"
            )
        x = input.transpose(0, time)
        x = x.flip(0) if reverse else x
        by_layer = []
        for depth, layer in enumerate(self.rnns):
            by_layer.append(layer(F.dropout(x, self.dropout, self.training) if depth else x))
            x = torch.stack([state[0] for state in by_layer[-1]])
        output = (x.flip(0) if reverse else x).transpose(0, time)

        def after(step: int, kind: int) -> list[Tensor]:
            return [states[step][kind] for states in by_layer]

        kinds, steps = range(len(self.rnns[0].hidden)), range(len(x))[:: -1 if reverse else 1]
        if collect_hidden:
            return output, [[after(step, kind) for step in steps] for kind in kinds]
        return output, [after(-1, kind) for kind in kinds]


class bidirectionalRNN(_Stateful):
    """Two independent stacks, joined only at the top, where torch's join after every layer."""

    def __init__(self, forwards: stackedRNN, backwards: stackedRNN) -> None:
        super().__init__()
        self.fwd, self.bckwrd = forwards, backwards
        self.rnns = nn.ModuleList([forwards, backwards])

    def forward(self, input: Tensor, collect_hidden: bool = False) -> tuple[Tensor, list[Any]]:
        both = self.fwd(input, collect_hidden), self.bckwrd(input, collect_hidden, reverse=True)
        output, states = _joined(*both)
        return output, states


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor):
        return torch.cat([first, second], -1)
    return [_joined(*pair) for pair in zip(first, second)]


def _factory(name: str, cell: _Cell) -> Callable[..., nn.Module]:
    def build(
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        output_size: int | None = None,
    ) -> nn.Module:
        """A stack of these cells. The arguments are torch's; `output_size` is its `proj_size`."""
        outputs = output_size or hidden_size
        if min(input_size, hidden_size, num_layers, outputs) < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"{name} needs sizes and layers of at least 1, and dropout in [0, 1]")
        if cell.step is _gru and outputs != hidden_size:
            raise ValueError("a GRU blends its state with its output, so it takes no output_size")

        def stack() -> stackedRNN:
            widths = [input_size] + [outputs] * (num_layers - 1)
            layers = [_Layer(cell, width, hidden_size, outputs, bias) for width in widths]
            return stackedRNN(layers, batch_first, dropout)

        return bidirectionalRNN(stack(), stack()) if bidirectional else stack()

    build.__name__ = build.__qualname__ = name
    return build


LSTM = _factory("LSTM", _Cell(_lstm, gates=4, has_memory=True))
mLSTM = _factory("mLSTM", _Cell(_lstm, gates=4, has_memory=True, multiplicative=True))
GRU = _factory("GRU", _Cell(_gru, gates=3))
ReLU = _factory("ReLU", _Cell(_relu, gates=1))
Tanh = _factory("Tanh", _Cell(_tanh, gates=1))

__all__ = ["GRU", "LSTM", "ReLU", "Tanh", "mLSTM"]
