"""The printed code of an encoder-decoder: greedy search, by the rules of its generation config."""

from xnnconfigs.hub.decoders import decoding, seq2seq
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Model, Subject

_SEARCH = """
{methods}
def logits_after(ids, cross):
    step = [torch.tensor([ids[-1:]]), torch.tensor([len(ids) - 1]), *cross]
    return decoder.execute(step)[0][0, -1].clone()
def generate(ids, cross, more_rules=()):
    first = len(ids)
    rules = [{rules}]
    for at in range(1, first):
        logits_after(ids[:at], cross)
    while len(ids) < {length} and (len(ids) == first or ids[-1] not in {ends}):
        logits = logits_after(ids, cross)
        for rule in [*rules, *more_rules]:
            logits = rule(torch.tensor([ids]), logits[None])[0]
        ids.append(int(logits.argmax()))
    return ids
"""
ANSWER = """
answer = processor.decode(ids, skip_special_tokens=True)
print(answer)"""


def search(subject: Subject) -> str:
    """It loads the file, and defines `encode(source)` and `generate(prompt, cross)`."""
    model, capacity = subject.model, seq2seq.window_of(subject).capacity
    rules, ends = ", ".join(_rules(model, capacity)), decoding.end_tokens(model)
    code = _SEARCH.format(methods=seq2seq.METHODS, rules=rules, length=capacity, ends=ends)
    return usage.load(subject) + code


def _rules(model: Model, capacity: int) -> list[str]:
    settings, ends = model.generation_config, decoding.end_tokens(model)
    arguments = {
        "repetition_penalty": "RepetitionPenaltyLogitsProcessor({})",
        "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor({})",
        "bad_words_ids": f"NoBadWordsLogitsProcessor({{}}, {ends})",
        "min_length": f"MinLengthLogitsProcessor({{}}, {ends})",
        "forced_bos_token_id": "ForcedBOSTokenLogitsProcessor({})",
        "forced_eos_token_id": f"ForcedEOSTokenLogitsProcessor({capacity}, {{}})",
        "suppress_tokens": "SuppressTokensLogitsProcessor({})",
        "begin_suppress_tokens": "SuppressTokensAtBeginLogitsProcessor({}, first)",
    }
    given = {name: getattr(settings, name, None) for name in arguments}
    return [
        f"transformers.{rule.format(given[name])}"
        for name, rule in arguments.items()
        if given[name] or (name.startswith("forced") and given[name] == 0)
    ]
