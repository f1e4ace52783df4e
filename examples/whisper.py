"""whisper-tiny transcribes speech, with timestamps. Argument: a sound file of any length."""

import sys

from xnnconfigs import hub

if len(sys.argv) != 2:
    sys.exit(__doc__)
hub.export("openai/whisper-tiny", "whisper.pte", one_file=True, progress=print)
for segment in hub.load("whisper.pte")(audio=sys.argv[1], timestamps=True):
    start, end = segment["timestamp"]
    print(f"{start:6.1f} to {end:6.1f} s {segment['text']}")
