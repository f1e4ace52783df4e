"""What transformers' feature extractors do to a sound, in a form that the file can hold."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import audio_utils

from xnnconfigs.hub.decoders.context import count_of

_SILENT = 1e-10
_KALDI_FRAME, _KALDI_HOP, _KALDI_FFT = 400, 160, 512
_KALDI_FLOOR, _PREEMPHASIS = 1.192092955078125e-07, 0.97


def counted(count: Tensor, least: int, most: int) -> int:
    """Reads a size from a tensor, which is first held to the range."""
    size = count_of(count.clamp(least, most), most)
    torch._check(size >= least)
    return size


def length_of(samples: Tensor) -> Tensor:
    return torch.full((1,), samples.shape[1])


def first(samples: Tensor, count: int) -> Tensor:
    """Returns that many samples, with zeros after the sound's end."""
    heard = samples.narrow(1, 0, counted(length_of(samples), 1, count)).flatten()
    return F.pad(heard, (0, count))[:count]


class MelSpectrogram(torch.nn.Module):
    """`frames` is what becomes of each sample of a frame before the Fourier transform."""

    def __init__(self, frames: Tensor, size: int, hop: int, filters: Any) -> None:
        super().__init__()
        spectrum = torch.fft.rfft(frames.double(), size)
        self.basis = torch.nn.Buffer(
            torch.cat([spectrum.real, spectrum.imag], 1).t().float().contiguous()
        )
        self.filters = torch.nn.Buffer(torch.tensor(filters).t().float().contiguous())
        self.hop, self.frame = hop, len(frames)

    def forward(self, signal: Tensor, count: int) -> Tensor:
        """Returns [count, bins]. The signal has a fixed length, of at least that many frames."""
        spans = -(-self.frame // self.hop)
        rows = F.pad(signal, (0, -len(signal) % self.hop + self.hop)).view(-1, self.hop)
        frames = torch.cat([rows.narrow(0, at, count) for at in range(spans)], 1)[:, : self.frame]
        real, imaginary = F.linear(frames, self.basis).square().chunk(2, 1)
        return F.linear(real + imaginary, self.filters)


class WhisperFeatures(torch.nn.Module):
    """It computes only the frames that hold sound, since those of the padding are all alike."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        size, self.window, self.frames = (
            extractor.n_fft,
            extractor.n_samples,
            extractor.nb_max_frames,
        )
        window = torch.hann_window(size, dtype=torch.float64).diag()
        self.mel = MelSpectrogram(window, size, extractor.hop_length, extractor.mel_filters)

    def forward(self, samples: Tensor) -> Tensor:
        half, window, length = self.mel.frame // 2, self.window, length_of(samples)
        signal = first(samples, window + half)
        reflected = signal[window - half - 1 : window - 1].flip(0)
        after = torch.where(length > window, signal[window:], reflected)
        signal = torch.cat([signal[1 : half + 1].flip(0), signal[:window], after])
        count = counted((length + half) // self.mel.hop + 1, 1, self.frames)
        energies = F.pad(self.mel(signal, count), (0, 0, 0, self.frames))[: self.frames]
        levels = energies.clamp(min=_SILENT).log() * (1 / 2.302585092994046)
        return ((levels.maximum(levels.amax() - 8) + 4) / 4).t()[None].contiguous()


class _Waveform(torch.nn.Module):
    def __init__(self, extractor: Any, least: int, most: int) -> None:
        super().__init__()
        self.normalizes, self.least, self.most = extractor.do_normalize, least, most

    def forward(self, samples: Tensor) -> Tensor:
        x = first(samples, self.most).narrow(
            0, 0, counted(length_of(samples), self.least, self.most)
        )
        if self.normalizes:
            x = x - x.mean()
            x = x * (x.square().mean() + 1e-7).rsqrt()
        return x[None].clone()


class _KaldiFeatures(torch.nn.Module):
    def __init__(self, extractor: Any, least: int, most: int) -> None:
        super().__init__()
        bins, rate = extractor.num_mel_bins, extractor.sampling_rate
        filters = audio_utils.mel_filter_bank(
            _KALDI_FFT // 2 + 1, bins, 20, rate // 2, rate, None, "kaldi", True
        )
        frames = (torch.eye(_KALDI_FRAME, dtype=torch.float64) - 1 / _KALDI_FRAME) * 2**15
        frames = frames - _PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        window = torch.tensor(audio_utils.window_function(_KALDI_FRAME, "povey", periodic=False))
        self.mel = MelSpectrogram(frames * window, _KALDI_FFT, _KALDI_HOP, filters)
        self.extractor, self.least, self.most = extractor, least, most

    def forward(self, samples: Tensor) -> Tensor:
        least, most = ((n - _KALDI_FRAME) // _KALDI_HOP + 1 for n in (self.least, self.most))
        count = counted((length_of(samples) - _KALDI_FRAME) // _KALDI_HOP + 1, least, most)
        x = self.mel(first(samples, self.most), count).clamp(min=_KALDI_FLOOR).log()
        if self.extractor.do_ceptral_normalize:
            centred = x - x.mean(0, True)
            x = centred if self.extractor.normalize_means else x
            if self.extractor.normalize_vars:
                x = x * centred.square().mean(0, True).clamp(min=_SILENT).rsqrt()
        return x[None].clone()


def in_the_file(extractor: Any, least: int, most: int) -> torch.nn.Module | None:
    """Returns the extractor's work on the first `most` samples, or None if it is not known."""
    kinds: dict[type, Callable[[Any, int, int], torch.nn.Module]] = {
        transformers.WhisperFeatureExtractor: lambda *given: WhisperFeatures(given[0]),
        transformers.Wav2Vec2FeatureExtractor: _Waveform,
        transformers.Speech2TextFeatureExtractor: _KaldiFeatures,
    }
    make = kinds.get(type(extractor))
    return make(extractor, least, most) if make else None
