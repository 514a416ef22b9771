"""What a step tells its caller: StepResult, AveragingError, and the warnings in the log."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal

from apiary._handles import Task
from apiary._library import ApiaryError, Guarantee, Status, StepInfo, library, text
from apiary._packing import unpack
from apiary.dht import logger
from apiary.peer_id import PeerID


class StepReport:
    """What is known of a step that has ended, whether or not it has succeeded. Members are named by their peer ids."""

    # All survivors were told the same, and hold the mean of exactly the members that are not in `lost`.
    atomic: bool = False
    # They also hold it bit for bit, with no rounding residue of their own.
    same_bits: bool = False
    # How many all-reduces were abandoned after a loss.
    retries: int = 0
    # A member that held the group up.
    slowest: str | None = None
    # Others may hold a result that this peer lacks, so call load_state_from_peers before the next step.
    must_download: bool = False
    # Who was lost, and why.
    lost: Mapping[str, str] = MappingProxyType({})
    # How many rounds older each member's state was than the newest. All are 0 without tag_rounds or atomic=True.
    rounds_behind: Mapping[str, int] = MappingProxyType({})
    # The members whose state was so old that they had the weight 0, and only received the mean.
    stale: frozenset[str] = frozenset()
    # How the all-reduce was laid out and what limited it, in a line for people.
    plan: str = ""
    # The seconds after the group had formed, and those of them in which it measured its network.
    allreduce_time: float = 0.0
    survey_time: float = 0.0

    def _read(self, task: Task) -> None:
        info, members = StepInfo(), {text(member.id): member for member in task.items(library.apiary_member_at)}
        library.apiary_step_describe(task.pointer, info)
        self.atomic = info.guarantee >= Guarantee.ATOMIC
        self.same_bits = info.guarantee >= Guarantee.SAME_BITS
        self.plan, self.allreduce_time, self.survey_time = text(info.plan), info.allreduce_s, info.survey_s
        self.retries, self.must_download = info.retries, info.must_download
        self.slowest = text(info.slowest.contents.id) if info.slowest else None
        self.lost = {peer: text(member.loss) for peer, member in members.items() if member.loss is not None}
        self.rounds_behind = {peer: member.rounds_behind for peer, member in members.items()}
        self.stale = frozenset(peer for peer, member in members.items() if member.is_stale)


class AveragingError(ApiaryError, StepReport):
    """A step has failed, and no value has changed. It has the attributes of StepReport; look at `must_download`."""


class StepResult(dict[str, Any], StepReport):
    """Maps the peer id of each member of the group, lost ones too, to the `gather` value that it gave.

    After a partial step that is `atomic`, the tensors hold the mean of exactly the members that are not in `lost`.
    After one that is not, each value is untouched or a mean of some of the members, and survivors may differ.
    """

    status: Literal["full", "partial"]
    lost: dict[str, str]


def result_of(task: Task, error_class: type[AveragingError] = AveragingError) -> StepResult:
    """Returns the result of a step that has ended, or raises its AveragingError."""
    status = task.wait(0)
    if status == Status.FAILED:
        error = error_class(task.message)
        error._read(task)
        raise error
    members = task.items(library.apiary_member_at)
    result = StepResult({PeerID(text(member.id)): unpack(bytes(member.gather)) for member in members})
    result.status = "full" if status == Status.DONE else "partial"
    result._read(task)
    return result


def log_warnings(task: Task, own_id: str) -> None:
    """Logs what a caller that never looks at the attributes of an ended step must still learn."""
    report = StepReport()
    report._read(task)
    if report.must_download:
        logger.warning("call load_state_from_peers before the next step: %s", task.message)
    for peer in sorted(report.stale):
        logger.warning(
            "the state of %s was %d rounds old, so it had the weight 0",
            "this peer" if peer == own_id else peer,
            report.rounds_behind[peer],
        )
