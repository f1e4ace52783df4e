"""Whisper's search: the prompt, silence, timestamps, repetitions, and sound beyond one window."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnconfigs.hub.decoders.choosing import best_token
from xnnconfigs.hub.decoders.context import counter
from xnnconfigs.hub.decoders.decoding import ContextLimits
from xnnconfigs.hub.decoders.rules import BANNED, Rules
from xnnconfigs.hub.decoders.search import Search
from xnnconfigs.hub.speech.features import length_of
from xnnconfigs.hub.speech.prompt import Prompt

NO_SPEECH = 0.7
"""On our clips whisper-tiny and -base give speech at most 0.46, and silence at least 0.8."""
# A text runs on once a phrase has come five times, and its copies have at least that many tokens.
_LONGEST_PHRASE, _COPIES, _LEAST_COPIED = 24, 4, 24
_MARK = 8
_RANGE_OF_FEATURES = 2  # No feature lies further below the loudest.


@dataclass(frozen=True)
class Hearing:
    window: int  # In samples.
    hop: int  # The samples of a frame. A timestamp counts pairs of frames.
    no_speech: float = NO_SPEECH
    latest_start: int | None = None  # The greatest first timestamp.
    has_stored_padding: bool = False


def _flag() -> Tensor:
    return torch.nn.Buffer(torch.zeros(1, dtype=torch.bool), persistent=False)


class WhisperSearch(Search):
    """`settings` are the language's token, the task's, and 1 for timestamps. 0 is the default.

    A call whose sound is just what the last one left goes on as transformers' long-form
    transcription does: in the same language, and with timestamps.
    """

    def __init__(
        self,
        limits: ContextLimits,
        rules: Rules,
        start_token: int,
        prompt: Prompt,
        hearing: Hearing,
    ) -> None:
        super().__init__(limits, rules, start_token)
        self.tokens, self.hearing = prompt, hearing
        self.left, self.language, self.last_time = counter(), counter(), counter()
        self.continues, self.is_timed = _flag(), _flag()
        self.mark = torch.nn.Buffer(torch.zeros(_MARK), persistent=False)
        self.peak = torch.nn.Buffer(torch.zeros(1), persistent=False)

    def usual_settings(self) -> Tensor:
        return torch.zeros(3, dtype=torch.long)

    def hear(self, samples: Tensor, features: Tensor, settings: Tensor) -> Tensor:
        """Starts the search, and returns the features for the encoder."""
        length, hearing = length_of(samples), self.hearing
        is_same = (_mark_at(samples, length * 0) == self.mark).all(0, True)
        continues = (length == self.left) & is_same
        peak = features.amax().view(1)
        peak = torch.where(continues, peak.maximum(self.peak), peak)
        features = features.maximum(peak - _RANGE_OF_FEATURES)
        if not hearing.has_stored_padding:  # transformers pads a last window's features with 0.
            heard = torch.where(continues, length // hearing.hop, features.shape[2])
            features = features * (torch.arange(features.shape[2]) < heard).float()
        self.begin()
        self.peak.copy_(peak)
        self.continues.copy_(continues)
        self.is_timed.copy_(continues | (length > hearing.window) | (settings[2:] != 0))
        return features

    def write_prompt(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the start token's logits. Returns whether to search, and with timestamps."""
        scores, tokens = logits[0, -1], self.tokens
        language, task = settings[:1], settings[1:2]
        task = torch.where(
            task > 0, task, torch.where(language > 0, tokens.usual_task, tokens.task)
        )
        if tokens.languages:
            known = torch.tensor(sorted(tokens.languages.values()))
            detected = known.index_select(0, scores.index_select(0, known).argmax(0, True))
            usual = torch.full((1,), tokens.language) if tokens.language else detected
            usual = torch.where(self.continues & (self.language > 0), self.language, usual)
            language = torch.where(language > 0, language, usual)
        length = self.length
        for token in (language, task, torch.where(self.is_timed, 0, tokens.no_timestamps)):
            self.text.index_copy_(0, length, token)
            length = length + (token > 0).long()
        peak = scores.amax(0, True)
        chances = (scores - peak).exp()
        has_speech = chances[tokens.no_speech] <= self.hearing.no_speech * chances.sum(0, True)
        self.language.copy_(language * has_speech.long())
        self.length.copy_(length)
        self.prompt_length.copy_(length)
        self.last_time.zero_()
        return has_speech & (length < self.rules.longest(length)), self.is_timed.clone()

    def choose(self, logits: Tensor, *source: Tensor) -> Tensor:
        return self._append_unless_it_runs_on(best_token(self._scores(logits)))

    def choose_timed(self, logits: Tensor) -> Tensor:
        """As transformers' WhisperTimeStampLogitsProcessor: timestamps come in pairs, and rise."""
        scores, first = self._scores(logits), self.tokens.first_timestamp
        end, count = self.rules.ends[0], self.length - self.prompt_length
        is_time = self._before(self.length, 2) >= first
        follows_time = is_time[1:] & (count >= 1)
        closes = follows_time & ~is_time[:1] & (count >= 2)  # A segment has just ended.
        steps = torch.arange(len(scores) - first)
        is_early = steps + first < self.last_time + (~closes).long()
        is_late = (count == 0) & (steps > (self.hearing.latest_start or len(steps)))
        times = scores[first:].masked_fill(is_early | is_late | (follows_time & ~closes), BANNED)
        words = scores[: self.tokens.no_timestamps]
        ceiling = torch.where(closes, BANNED, torch.inf)
        word = best_token(torch.cat([words[:end].minimum(ceiling), words[end:]]))
        peak = times.amax(0, True)
        all_times = (times - peak).exp().sum(0, True).log() + peak
        takes_time = (count == 0) | (all_times > scores.index_select(0, word))
        token = torch.where(takes_time, times.argmax(0, True) + first, word)
        is_new_time = takes_time & (self.done == self.length)
        self.last_time.copy_(torch.where(is_new_time, token, self.last_time))
        return self._append_unless_it_runs_on(token)

    def finish(self, samples: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the ids, and the samples that they cover. It drops a segment that is cut off."""
        hearing, first, total = self.hearing, self.tokens.first_timestamp, length_of(samples)
        places = torch.arange(len(self.text))
        has_ended = (self._before(self.length, 1) == self.rules.ends[0]) & (self.length > 1)
        stop = self.length - has_ended.long()
        is_time = (self.text >= first) & (places >= self.prompt_length) & (places < stop)
        pair = torch.where(is_time & F.pad(is_time, (1, 0))[:-1], places, 0).amax(0, True)
        last_two = self._before(stop, 2) >= first
        covered = (self.text.index_select(0, (pair - 1).clamp(min=0)) - first) * (2 * hearing.hop)
        is_long = self.continues | (total > hearing.window)
        is_cut = is_long & (pair > 0) & (covered > 0) & (last_two[:1] | ~last_two[1:])
        used = torch.where(is_cut, covered, hearing.window)
        used = torch.where(total - used < hearing.hop, total, used)
        is_hidden = is_time & self.is_timed & (settings[2:] == 0)
        is_kept = (places < torch.where(is_cut, pair, self.length)) & ~is_hidden
        self.left.copy_(total - used)
        self.mark.copy_(_mark_at(samples, used))
        return self.text[is_kept][None], used

    def _before(self, place: Tensor, count: int) -> Tensor:
        return self.text.index_select(0, (place - count + torch.arange(count)).clamp(min=0))

    def _append_unless_it_runs_on(self, token: Tensor) -> Tensor:
        """A phrase that runs on ends the text, which keeps one copy of it."""
        goes_on, longest = self._append(token), _LONGEST_PHRASE * _COPIES
        periods = torch.arange(1, _LONGEST_PHRASE + 1)
        spans = (periods * _COPIES).clamp(min=_LEAST_COPIED)
        # The last token first. All timestamps count as one, and in floats a delegate compares.
        tail = self._before(self.length, longest + _LONGEST_PHRASE).flip(0)
        tail = tail.clamp(max=self.tokens.first_timestamp).float()
        lags = torch.arange(longest)
        earlier = tail.index_select(0, (periods[:, None] + lags).flatten()).view(-1, longest)
        differences = ((earlier - tail[:longest]).abs() * (lags < spans[:, None]).float()).sum(1)
        runs_on = (differences == 0) & (spans + periods <= self.length - self.prompt_length)
        copied = torch.where(runs_on, spans, longest + 1).amin(0, True)
        is_repeated = copied <= longest
        self.length.sub_(copied * is_repeated.long())
        return goes_on & ~is_repeated


def _mark_at(samples: Tensor, place: Tensor) -> Tensor:
    """Returns a few samples, by which the rest of a sound is known again."""
    places = (place + torch.arange(_MARK) * 97).minimum(length_of(samples) - 1)
    return samples.index_select(1, places)[0]
