"""An LSTM language model, conditioned on one vector per image or video. The vocabulary ends in UNK, EOS and BOS."""

import torch
from torch import Tensor, nn

from raytrain.tasks.captioning.spec import CaptioningSpec
from raytrain.tasks.clips.lstm import Lstm

_MASKED_LOGIT = -1e9


class Decoder(nn.Module):
    def __init__(self, spec: CaptioningSpec, channels: int, words: int, word_width: int) -> None:
        super().__init__()
        self.conditioning, self.end, self.start = spec.conditioning, words - 2, words - 1
        self.norm, self.dropout = nn.LayerNorm(channels), nn.Dropout(spec.dropout)
        self.frames = Lstm(channels, spec.hidden, 1) if spec.frames == "lstm" else None
        context_width = spec.hidden if spec.conditioning == "state_bias" else word_width
        self.seen = nn.Linear(spec.hidden if self.frames else channels, context_width)
        self.embedding = nn.Embedding(words, word_width)
        self.lstm = Lstm(word_width * (2 if spec.conditioning == "input_concat" else 1), spec.hidden, spec.layers)
        self.linear = nn.Linear(spec.hidden, words)

    def forward(self, frames: Tensor, words: Tensor) -> Tensor:
        """Teacher forcing: the logits of each next word, given the true ones before it."""
        previous = torch.cat([torch.full_like(words[:, :1], self.start), words[:, :-1]], 1)
        return self._decode(previous, *self._initial_state(frames))[0]

    def beam_search(self, frames: Tensor, longest: int, beam: int) -> Tensor:
        """Beam search. N x `longest` words, padded with EOS; the highest mean log-probability wins."""
        context, state = (tensor.repeat_interleave(beam, 0) for tensor in self._initial_state(frames))
        vocabulary = torch.arange(self.start + 1, device=frames.device)
        forbidden = _MASKED_LOGIT * ((vocabulary == self.end - 1) | (vocabulary == self.start))
        only_end = _MASKED_LOGIT * (vocabulary != self.end)
        scores = (_MASKED_LOGIT * (torch.arange(beam, device=frames.device) > 0)).expand(frames.shape[0], -1)
        words = torch.full_like(context[:, :1], self.start, dtype=torch.int64)
        beam_offsets = beam * torch.arange(frames.shape[0], device=frames.device)[:, None]
        for _ in range(longest):
            logits, state = self._decode(words[:, -1:], context, state)
            log_probs = (logits[:, 0].float() + forbidden).log_softmax(1)
            log_probs = torch.where(words[:, -1:] == self.end, only_end, log_probs).unflatten(0, (-1, beam))
            scores, chosen = (scores[:, :, None] + log_probs).flatten(1).topk(beam)
            parents = (beam_offsets + chosen // len(vocabulary)).flatten()
            words = torch.cat([words[parents], (chosen % len(vocabulary)).reshape(-1, 1)], 1)
            state = state[parents]
        lengths = (words != self.end).sum(1).view(-1, beam)
        return words[beam_offsets[:, 0] + (scores / lengths).argmax(1), 1:]

    def _initial_state(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.norm(frames)
        pooled = self.frames(frames)[0][:, -1] if self.frames else frames.mean(1)
        context = self.seen(self.dropout(pooled)).float()
        if self.conditioning == "input_bias":
            return context, self.lstm(context[:, None])[1]
        start = context if self.conditioning == "state_bias" else context.new_zeros(context.shape[0], self.lstm.hidden)
        return context, self.lstm.starting_with(start)

    def _decode(self, words: Tensor, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        steps = self.embedding(words)
        if self.conditioning == "input_concat":
            steps = torch.cat([steps, context[:, None].expand(-1, words.shape[1], -1)], 2)
        outputs, state = self.lstm(self.dropout(steps), state)
        return self.linear(self.dropout(outputs)), state
