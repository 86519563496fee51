"""What a rule may know of the rules that ran before it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.model.claims import Bucket, Finding, Source
from whyidle.model.kinds import Kind, Role


@dataclass(frozen=True)
class Earlier:
    """The findings so far, and the time that they leave unexplained."""

    facts: Facts
    findings: tuple[Finding, ...] = ()

    def has(self, kind: Kind, cause: str | None = None) -> bool:
        """Return whether there is a finding of this kind, and of this cause if one is given."""
        causes = [finding.claim.cause for finding in self.findings if finding.kind is kind]
        return any(cause in (None, each) for each in causes)

    def has_role(self, source: Source, *roles: Role) -> bool:
        return any(each.claim.source is source and each.role in roles for each in self.findings)

    @property
    def has_a_cause(self) -> bool:
        """Return whether some finding names a cause that is worth a warning."""
        causes = (finding for finding in self.findings if finding.role is Role.CAUSE)
        return any(finding.severity != "info" for finding in causes)

    @property
    def has_a_cause_in_the_run(self) -> bool:
        in_the_run = tuple(each for each in self.findings if each.claim.source is Source.RUN)
        return replace(self, findings=in_the_run).has_a_cause

    def explained_ms(self, bucket: Bucket) -> float:
        return sum(finding.claim.explains.get(bucket, 0.0) for finding in self.findings)

    def unexplained(self, bucket: Bucket, min_share: float) -> Iterator[Loss]:
        """Yield the bucket's losses, less what is explained, where that leaves this share."""
        for loss in self.facts.breakdown.of(bucket):
            left_ms = loss.ms - self.explained_ms(bucket)
            if loss.baseline.matters(left_ms, min_share):
                yield replace(loss, ms=left_ms)
