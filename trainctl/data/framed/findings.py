"""What the scan of an annotated data set has found wrong: in short for `fit`, and in full for `check`."""

from dataclasses import dataclass, field

from trainctl.data.labelled.inputs import SKIP_ADVICE
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural, printable

_SHOWN_FAULTS = 5


@dataclass
class Findings:
    """Sentences that each name a file.

    Attributes:
        faults: Samples that cannot be used.
        unannotated: The paths of images that are left out because they have no annotation.
        warnings: Flaws that have been put right, such as a box that was cut to its image.
        remarks: What may well be meant, such as an image without objects. Only `check` shows these.
    """

    faults: list[str] = field(default_factory=list)
    unannotated: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def refuse_faults(self, in_full: bool) -> None:
        """Raise an `InputError` that lists the faults, if there are any."""
        if not self.faults:
            return
        shown = self.faults if in_full else self.faults[:_SHOWN_FAULTS]
        listed = "".join(f"  {printable(line)}\n" for line in shown)
        rest = "" if shown == self.faults else "`trainctl check` lists them all. "
        raise InputError(f"{plural(len(self.faults), 'sample')} cannot be used:\n{listed}{rest}{SKIP_ADVICE}")

    def log_summary(self) -> None:
        """Warn once of each kind of finding, with its first case."""
        kinds = (
            ("Skipping {} that cannot be used", "sample", self.faults),
            ("Leaving out {} with no annotation", "image", self.unannotated),
            ("The annotations have {}", "flaw", self.warnings),
        )
        for summary, noun, cases in kinds:
            if cases:
                first = printable(cases[0]).removesuffix(".")
                rest = " `trainctl check` lists them all." if len(cases) > 1 else ""
                log.warning(f"{summary.format(plural(len(cases), noun))}: {first}.{rest}")

    def lines(self, skips_faults: bool) -> list[str]:
        """Return a line for each finding. Faults are among them only if their samples are left out."""
        left_out = [f"{path} has no annotation." for path in self.unannotated]
        left_out += self.faults if skips_faults else []
        lines = [f"left out: {line}" for line in left_out]
        lines += [f"warning: {line}" for line in self.warnings]
        lines += [f"note: {line}" for line in self.remarks]
        return [printable(line) for line in lines]
