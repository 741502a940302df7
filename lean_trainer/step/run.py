"""The parts of one run. Each keeps its own state, and nothing replaces them while the run lasts."""

from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from transformers import Trainer

from ..core import RunContext
from ..evidence.backbone import Backbone
from ..evidence.checks import Evidence
from ..evidence.knowledge import Knowledge, Subject
from ..memory.planner import Planner
from ..plan import Decision, Notices
from ..savings import ModelSavings, Savings
from .context import other_models
from .contract import Contract, contract_of


@dataclass(frozen=True)
class Run:
    context: RunContext
    contract: Contract
    savings: Savings
    planner: Planner
    known: Knowledge
    evidence: Evidence
    notices: Notices

    def status(self) -> dict[str, Decision]:
        policy = self.savings.policy
        rows = self.savings.status() | self.planner.status(policy.record) | self.evidence.status()
        if why := self.known.why_trainer_differs():
            row = rows[policy.regroup.name]
            note = f"{self.context.stock_trainer}'s gradient differs from this one, as {why}"
            rows[policy.regroup.name] = replace(row, reason=f"{row.reason}. {note}")
        return rows


def start_run(trainer: Trainer, context: RunContext, why_no_savings: str = "") -> Run:
    """This runs no model."""
    contract, model, notices = contract_of(trainer), trainer.model, Notices()

    def savings_of(model: nn.Module, context: RunContext) -> ModelSavings:
        savings = ModelSavings(model, context, Backbone(), contract.own_savings())
        if why_no_savings:
            savings.switch_off([saving.name for saving in savings.all], why_no_savings)
        return savings

    savings = Savings(model, context, savings_of)
    planner = Planner(model, savings.policy.remedies, context, notices)
    subject = Subject(model, trainer.model_wrapped if context.sharding else model, contract.objective(), context)
    known = Knowledge(subject, savings, planner, notices)
    return Run(context, contract, savings, planner, known, Evidence(known, partial(other_models, trainer)), notices)
