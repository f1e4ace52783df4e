"""whisper-tiny transcribes English. Argument: a sound file of up to 30 seconds, at 16 kHz."""

import sys

import soundfile
import torch
import transformers
from executorch.runtime import Runtime

from xnnconfigs import hub

NAME = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

if len(sys.argv) != 2:
    sys.exit(__doc__)
sound, rate = soundfile.read(sys.argv[1], always_2d=True)
processor = transformers.AutoProcessor.from_pretrained(NAME)
features = processor(sound.mean(1), sampling_rate=rate, return_tensors="pt").input_features
hub.export(NAME, "whisper.pte", progress=print)
program = Runtime.get().load_program("whisper.pte")
cross = program.load_method("encoder").execute([features])
ids, start = processor.tokenizer.convert_tokens_to_ids(PROMPT), 0
while len(ids) < 448 and ids[-1] != processor.tokenizer.eos_token_id:
    step = [torch.tensor([ids[start:]]), torch.arange(start, len(ids)), *cross]
    start = len(ids)
    ids.append(int(program.load_method("text_decoder").execute(step)[0].argmax()))
print(processor.decode(ids, skip_special_tokens=True))
