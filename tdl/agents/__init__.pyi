from . import actors, base, wrappers
from .actors import ActorCritic, TracePolicyGradient
from .control import (
    ExpectedSarsaLambda,
    MonteCarloControl,
    NStepSarsa,
    OfflineSarsaLambda,
    OnlineSarsaLambda,
    QLambda,
    SarsaLambda,
    TrueOnlineSarsa,
)
from .episodic import MonteCarlo
from .horde import Horde
from .lambda_return import OfflineLambdaReturn, OnlineLambdaReturn
from .n_step import NStepTD
from .normalized import Normalized
from .off_policy import (
    TDC,
    EmphaticTD,
    GTDLambda,
    OffPolicySarsaLambda,
    OffPolicyTD,
    Retrace,
    TreeBackup,
)
from .qrc import QRCLambda
from .reinforce import Reinforce
from .streaming import stream_ac, stream_q, stream_qrc, stream_sarsa, stream_td
from .td_lambda import TDLambda, TrueOnlineTD

__all__ = [
    "TDC",
    "ActorCritic",
    "EmphaticTD",
    "ExpectedSarsaLambda",
    "GTDLambda",
    "Horde",
    "MonteCarlo",
    "MonteCarloControl",
    "NStepSarsa",
    "NStepTD",
    "Normalized",
    "OffPolicySarsaLambda",
    "OffPolicyTD",
    "OfflineLambdaReturn",
    "OfflineSarsaLambda",
    "OnlineLambdaReturn",
    "OnlineSarsaLambda",
    "QLambda",
    "QRCLambda",
    "Reinforce",
    "Retrace",
    "SarsaLambda",
    "TDLambda",
    "TracePolicyGradient",
    "TreeBackup",
    "TrueOnlineSarsa",
    "TrueOnlineTD",
    "actors",
    "base",
    "stream_ac",
    "stream_q",
    "stream_qrc",
    "stream_sarsa",
    "stream_td",
    "wrappers",
]
