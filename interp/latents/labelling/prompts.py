"""The questions that a labeller is asked, and the parsing of its labels."""

import re

from interp.latents.labelling.evidence import Evidence, build_collage
from interp.latents.labelling.held_out import HeldOutExample
from interp.latents.labelling.labellers import Question

MAX_LABEL_LENGTH = 80


def build_naming_question(evidence: Evidence) -> Question:
    """Return the request for a label, with a collage of any crops."""
    phrases = "".join(f"- {excerpt.text}\n" for excerpt in evidence.excerpts)
    if evidence.patches:
        hint = f"These phrases are related:\n{phrases}\n" if phrases else ""
        text = f"{hint}What appears in all of these pictures? Answer with a few words."
        return Question(build_collage(evidence.patches), text)
    words = ", ".join(excerpt.token for excerpt in evidence.excerpts)
    text = f"{phrases}\nAnswer with a few words. What do the words {words} have in common?"
    return Question(None, text, " They are all")


def build_detection_question(label: str, example: HeldOutExample) -> Question:
    """The label comes last, so that the questions about one example share a prefix."""
    if example.excerpt is None:
        return Question(example.image, f'Does this image show "{label}"?')
    token, text = example.excerpt
    return Question(None, f'Text: {text}\nIs the word {token} an example of "{label}"?')


def parse_label(reply: str) -> str:
    """Return the first sentence of a reply, without quotes or markup, and of bounded length."""
    sentence = re.split(r"\n|(?<=\w\w)\.\s", reply.strip())[0]
    sentence = re.sub(r"^(label:|they are all\b)", "", sentence.strip("* "), flags=re.I)
    return sentence.strip(" .*`\"'")[:MAX_LABEL_LENGTH]
