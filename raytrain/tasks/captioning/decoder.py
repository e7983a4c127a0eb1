"""An LSTM that writes words, given one vector for what it sees. The vocabulary ends in UNK, EOS and BOS."""

import torch
from torch import Tensor, nn

from raytrain.tasks.captioning.spec import CaptioningSpec
from raytrain.tasks.clips.lstm import Lstm

_NEVER = -1e9


class Decoder(nn.Module):
    def __init__(self, spec: CaptioningSpec, channels: int, words: int, word_width: int) -> None:
        super().__init__()
        self.conditioning, self.end, self.start = spec.conditioning, words - 2, words - 1
        self.norm, self.dropout = nn.LayerNorm(channels), nn.Dropout(spec.dropout)
        self.frames = Lstm(channels, spec.hidden, 1) if spec.frames == "lstm" else None
        seen = spec.hidden if spec.conditioning == "state_bias" else word_width
        self.seen = nn.Linear(spec.hidden if self.frames else channels, seen)
        self.embedding = nn.Embedding(words, word_width)
        self.lstm = Lstm(word_width * (2 if spec.conditioning == "input_concat" else 1), spec.hidden, spec.layers)
        self.linear = nn.Linear(spec.hidden, words)

    def forward(self, frames: Tensor, words: Tensor) -> Tensor:
        """The logits of each next word, when the true ones before it are given."""
        before = torch.cat([torch.full_like(words[:, :1], self.start), words[:, :-1]], 1)
        return self._continued(before, *self._begun(frames))[0]

    def written(self, frames: Tensor, longest: int, beam: int) -> Tensor:
        """N x `longest` words, with EOS after the end. Of the beam's captions, the likeliest per word wins."""
        seen, state = (each.repeat_interleave(beam, 0) for each in self._begun(frames))
        vocabulary = torch.arange(self.start + 1, device=frames.device)
        forbidden, only_end = (
            _NEVER * ((vocabulary == self.end - 1) | (vocabulary == self.start)),
            _NEVER * (vocabulary != self.end),
        )
        scores = (_NEVER * (torch.arange(beam, device=frames.device) > 0)).expand(frames.shape[0], -1)
        words = torch.full_like(seen[:, :1], self.start, dtype=torch.int64)
        firsts = beam * torch.arange(frames.shape[0], device=frames.device)[:, None]
        for _ in range(longest):
            logits, state = self._continued(words[:, -1:], seen, state)
            chances = torch.where(
                words[:, -1:] == self.end, only_end, (logits[:, 0].float() + forbidden).log_softmax(1)
            )
            scores, chosen = (scores[:, :, None] + chances.unflatten(0, (-1, beam))).flatten(1).topk(beam)
            parents = (firsts + chosen // len(vocabulary)).flatten()
            words, state = torch.cat([words[parents], (chosen % len(vocabulary)).reshape(-1, 1)], 1), state[parents]
        lengths = (words != self.end).sum(1).view(-1, beam)
        return words[firsts[:, 0] + (scores / lengths).argmax(1), 1:]

    def _begun(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.norm(frames)
        seen = self.seen(self.dropout(self.frames(frames)[0][:, -1] if self.frames else frames.mean(1))).float()
        if self.conditioning == "input_bias":
            return seen, self.lstm(seen[:, None])[1]
        is_state = self.conditioning == "state_bias"
        return seen, self.lstm.starting_with(seen if is_state else seen.new_zeros(seen.shape[0], self.lstm.hidden))

    def _continued(self, words: Tensor, seen: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.embedding(words)
        if self.conditioning == "input_concat":
            steps = torch.cat([steps, seen[:, None].expand(-1, words.shape[1], -1)], 2)
        outputs, state = self.lstm(self.dropout(steps), state)
        return self.linear(self.dropout(outputs)), state
