"""torch.nn's layers and losses with their options, and the idioms of training code.

A case's floating inputs are parameters, so its gradients and its outputs all bear its name.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Case(nn.Module):
    def __init__(self, layer, *inputs, fixed=(), **options):
        super().__init__()
        self.layer, self.fixed, self.options = layer, fixed, options
        self.inputs = nn.ParameterList(
            torch.randn(x) if isinstance(x, tuple) else x.clone() for x in inputs
        )

    def forward(self):
        return self.layer(*(x * 1 for x in self.inputs), *self.fixed, **self.options)


class Together(nn.ModuleDict):
    def forward(self, x):
        return {"echo": -x} | {name: case() for name, case in self.items()}


class Stateful(nn.Module):
    """`step(self, x)`, with a buffer, a counter and two layers, of which one is frozen."""

    def __init__(self, step, persistent=True):
        super().__init__()
        self.step, self.student = step, nn.Linear(4, 4)
        self.teacher = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("center", torch.full((4,), 0.1), persistent=persistent)
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)


def table(*rows):
    """Rows of a layer and its inputs, named after the layer, or of a name and a case."""
    cases = {}
    for first, *rest in rows:
        name = first if isinstance(first, str) else type(first).__name__
        number = sum(other.split("-")[0] == name for other in cases)
        case = rest[0] if isinstance(first, str) else Case(first, *rest)
        cases[f"{name}-{number + 1}" if number else name] = case
    return cases


def given(layer, inputs, *fixed, **options):
    return type(layer).__name__, Case(layer, *inputs, fixed=fixed, **options)


def calls(name, function, *inputs):
    return name, Case(function, *inputs)


ROWS, LINE, PLANE, VOLUME = (5, 4), (2, 4, 7), (2, 4, 6, 5), (2, 4, 4, 5, 3)
SPACES = {1: LINE, 2: PLANE, 3: VOLUME}
KINKS = torch.tensor([[-6, -3, -2, -1, -0.5, -0.2], [0, 0.3, 0.5, 1, 3, 6]])
LARGE = torch.tensor([-100.0, -60, -30, -19, 19, 30, 60, 100])
TINY = torch.tensor([-1e-6, -1e-8, 1e-9, 3e-7])
TIES = torch.tensor([[1.0, 1, 0, 1], [0, 0, 0, 0], [-2, 3, 3, -2]])
IDS = torch.tensor([[1, 2, 5, 5], [3, 5, 1, 1], [0, 0, 4, 5]])
CLASSES, IGNORING = torch.tensor([0, 3, 1, 1, 2]), torch.tensor([0, -100, 1, 1, -100])
CHANCES, WEIGHTS = torch.rand(ROWS).softmax(1), torch.rand(4) + 0.5
SIGNS = torch.randn(ROWS).sign()


def in_each_space(name, *arguments, **options):
    layers = {n: getattr(nn, name.format(n), None) for n in SPACES}
    return [(layer(*arguments, **options), SPACES[n]) for n, layer in layers.items() if layer]


_UNITS = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish
PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"""
ACTIVATIONS = table(
    *((getattr(nn, name)(), KINKS) for name in _UNITS.split()),
    *((unit(), LARGE) for unit in (nn.ELU, nn.GELU, nn.LogSigmoid, nn.Mish, nn.SiLU, nn.Softplus)),
    *((unit(dim), PLANE) for unit in (nn.Softmax, nn.Softmin, nn.LogSoftmax) for dim in (1, -1)),
    *((unit(inplace=True), KINKS) for unit in (nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU)),
    (nn.CELU(0.5), KINKS),
    (nn.ELU(2.0), KINKS),
    (nn.GELU("tanh"), KINKS),
    (nn.GLU(1), PLANE),
    (nn.Hardtanh(-2, 3), KINKS),
    (nn.LeakyReLU(0.3), KINKS),
    (nn.LogSoftmax(0), LARGE),
    (nn.PReLU(4), PLANE),
    (nn.Softmax2d(), PLANE),
    (nn.Softplus(2, 1), KINKS),
    (nn.Threshold(0.5, -7), KINKS),
)

_PADDED = torch.tensor([[False] * 4, [False, False, True, True]])
_SMALL = {"dim_feedforward": 4, "batch_first": True}
PRODUCTS = table(
    (nn.Linear(4, 3), ROWS),
    (nn.Linear(7, 3, bias=False), LINE),
    (nn.Bilinear(4, 4, 3), ROWS, ROWS),
    *in_each_space("Conv{}d", 4, 6, 3, stride=2, padding=1, groups=2),
    *in_each_space("Conv{}d", 4, 2, 2, padding="same", dilation=2, bias=False),
    *((nn.Conv2d(4, 2, 3, 1, 1, padding_mode=m), PLANE) for m in ("reflect", "circular")),
    *in_each_space("ConvTranspose{}d", 4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
    *(
        given(nn.Embedding(6, 4, **options), [], IDS)
        for options in ({}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"sparse": True})
    ),
    *(
        given(nn.EmbeddingBag(6, 4, mode=mode, padding_idx=padding), [], IDS)
        for mode in ("sum", "mean", "max")
        for padding in (None, 5)
    ),
    given(nn.EmbeddingBag(6, 4), [], IDS.flatten(), torch.tensor([0, 5, 5, 9])),
    given(nn.EmbeddingBag(6, 4, mode="sum"), [], IDS, per_sample_weights=torch.rand(3, 4)),
    given(nn.MultiheadAttention(4, 2, 0.25, batch_first=True), [(2, 4, 4)] * 3, _PADDED),
    (nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True), *[(3, 2, 4)] * 3),
    (nn.TransformerEncoderLayer(4, 2, norm_first=True, activation="gelu", **_SMALL), (2, 3, 4)),
    (nn.Transformer(4, 2, 1, 1, **_SMALL), (2, 3, 4), (2, 5, 4)),
    *((cell(4, 3), ROWS) for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)),
    *((layer(4, 3), (2, 2, 4)) for layer in (nn.RNN, nn.GRU, nn.LSTM)),
    (nn.RNN(4, 3, 2, "relu", bias=False, bidirectional=True), (2, 2, 4)),
    (nn.GRU(4, 3, 2, dropout=0.25, batch_first=True), (3, 2, 4)),
    (nn.CosineSimilarity(), TIES, (3, 4)),
    (nn.PairwiseDistance(), ROWS, ROWS),
)

WINDOWS = table(
    *in_each_space("MaxPool{}d", 2),
    *in_each_space("MaxPool{}d", 3, 2, 1, ceil_mode=True),
    (nn.MaxPool1d(2), TIES[None]),
    *in_each_space("AvgPool{}d", 3, 2, 1),
    *in_each_space("AvgPool{}d", 3, 2, 1, ceil_mode=True, count_include_pad=False),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), PLANE),
    (nn.AvgPool2d(2, divisor_override=3), PLANE),
    *in_each_space("AdaptiveAvgPool{}d", 1),
    (nn.AdaptiveAvgPool2d((4, 2)), PLANE),
    *in_each_space("AdaptiveMaxPool{}d", 1),
    (nn.AdaptiveMaxPool1d(1), TIES[None]),
    *in_each_space("LPPool{}d", 2, 2),
    *(row for kind in ("Zero", "Reflection") for row in in_each_space(kind + "Pad{}d", 2)),
    *(row for kind in ("Replication", "Circular") for row in in_each_space(kind + "Pad{}d", 1)),
    *in_each_space("ConstantPad{}d", 1, 0.5),
    *((nn.Upsample(scale_factor=1.5, mode=m), PLANE) for m in ("nearest", "bilinear", "bicubic")),
    (nn.Upsample(11, mode="linear", align_corners=True), LINE),
    (nn.Upsample(5, mode="trilinear"), VOLUME),
    (nn.UpsamplingNearest2d(scale_factor=2), PLANE),
    (nn.UpsamplingBilinear2d((4, 9)), PLANE),
    *(
        given(getattr(nn, f"MaxUnpool{n}d")(2), [(1,) * (n + 2)], torch.ones((1,) * (n + 2)).long())
        for n in SPACES
    ),
    (nn.PixelShuffle(2), PLANE),
    (nn.PixelUnshuffle(2), (2, 1, 4, 6)),
    (nn.ChannelShuffle(2), PLANE),
    (nn.Flatten(), PLANE),
    (nn.Unflatten(1, (2, 2)), ROWS),
    (nn.Unfold(2, padding=1, stride=2), PLANE),
    (nn.Fold((3, 3), 2), (2, 8, 4)),
)

MODES = table(
    *in_each_space("BatchNorm{}d", 4, momentum=0.3),
    (nn.BatchNorm1d(4, affine=False), ROWS),
    (nn.BatchNorm1d(4, track_running_stats=False), ROWS),
    (nn.BatchNorm2d(4, momentum=None), PLANE),
    (nn.BatchNorm2d(4).eval(), PLANE),
    (nn.SyncBatchNorm(4), PLANE),
    *in_each_space("InstanceNorm{}d", 4, affine=True),
    (nn.InstanceNorm1d(4), LINE),
    (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), PLANE),
    (nn.GroupNorm(2, 4), PLANE),
    (nn.GroupNorm(1, 4, eps=0.1, affine=False), ROWS),
    (nn.LayerNorm((6, 5)), PLANE),
    (nn.LayerNorm(4, elementwise_affine=False), ROWS),
    (nn.LayerNorm(4, bias=False), ROWS),
    (nn.RMSNorm(4), ROWS),
    (nn.LocalResponseNorm(3, alpha=0.5), PLANE),
    *((nn.Dropout(p), ROWS) for p in (0, 0.3, 1)),
    (nn.Dropout(inplace=True), ROWS),
    (nn.Dropout().eval(), ROWS),
    *in_each_space("Dropout{}d", 0.4),
    (nn.AlphaDropout(0.3), ROWS),
    (nn.FeatureAlphaDropout(0.3), PLANE),
    ("spectral_norm", Case(parametrizations.spectral_norm(nn.Linear(4, 3)), ROWS)),
    ("old_spectral_norm", Case(nn.utils.spectral_norm(nn.Linear(4, 3)), ROWS)),
    ("weight_norm", Case(parametrizations.weight_norm(nn.Linear(4, 3)), ROWS)),
)


def reductions(loss, inputs, *fixed, **options):
    return [given(loss(reduction=r, **options), inputs, *fixed) for r in ("mean", "none")]


_NEAR = KINKS, torch.zeros(2, 6)
LOSSES = table(
    *(row for loss in (nn.L1Loss, nn.MSELoss) for row in reductions(loss, _NEAR)),
    *reductions(nn.SmoothL1Loss, _NEAR, beta=0.5),
    *reductions(nn.HuberLoss, _NEAR, delta=2.0),
    *(
        row
        for options in ({}, {"label_smoothing": 0.2, "weight": WEIGHTS})
        for target in (IGNORING, CHANCES)
        for row in reductions(nn.CrossEntropyLoss, [ROWS], target, **options)
    ),
    given(nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, reduction="sum"), [ROWS], CLASSES),
    given(nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), [(3, 4, 4)], IDS % 4),
    given(nn.CrossEntropyLoss(label_smoothing=0.1), [(4,)], CLASSES[1]),
    given(nn.CrossEntropyLoss(), [ROWS, CHANCES]),
    given(nn.CrossEntropyLoss(), [LARGE.reshape(2, 4)], CLASSES[:2]),
    *reductions(nn.NLLLoss, [ROWS], IGNORING, weight=WEIGHTS),
    *reductions(nn.BCELoss, [CHANCES], CHANCES.flip(0), weight=WEIGHTS),
    given(nn.BCELoss(), [torch.tensor([0.0, 1, 0, 1, 0.5])], torch.tensor([0.0, 1, 1, 0, 1])),
    calls(
        "bce_of_sigmoid",
        lambda z: F.binary_cross_entropy(z.sigmoid(), z.detach() * 0 + 1),
        LARGE[2:] / 1.2,
    ),
    *reductions(nn.BCEWithLogitsLoss, [ROWS], CHANCES, weight=WEIGHTS, pos_weight=WEIGHTS),
    *reductions(nn.BCEWithLogitsLoss, [LARGE], torch.arange(8.0) % 2),
    given(nn.BCEWithLogitsLoss(), [KINKS], torch.ones(2, 6)),
    given(nn.KLDivLoss(reduction="batchmean"), [ROWS], CHANCES * (SIGNS > 0)),
    given(nn.KLDivLoss(reduction="sum", log_target=True), [ROWS, ROWS]),
    given(nn.KLDivLoss(reduction="sum"), [ROWS, CHANCES]),
    *reductions(nn.PoissonNLLLoss, [ROWS], CHANCES * 9, full=True),
    given(nn.PoissonNLLLoss(log_input=False), [CHANCES], CHANCES * 9),
    given(nn.GaussianNLLLoss(full=True, eps=0.25), [ROWS, ROWS, CHANCES]),
    *reductions(nn.SoftMarginLoss, [ROWS], SIGNS),
    given(nn.SoftMarginLoss(), [LARGE[1:-1]], torch.ones(6)),
    given(nn.MultiLabelSoftMarginLoss(), [LARGE.reshape(2, 4)], (SIGNS[:2] + 1) / 2),
    given(nn.MultiMarginLoss(p=2, weight=WEIGHTS), [ROWS], CLASSES),
    given(nn.MultiLabelMarginLoss(), [(2, 4)], torch.tensor([[3, 0, -1, 1], [1, -1, 0, 0]])),
    given(nn.LinearCrossEntropyLoss(4, 4, label_smoothing=0.1), [ROWS], CLASSES),
    given(nn.HingeEmbeddingLoss(), [ROWS], SIGNS),
    given(nn.MarginRankingLoss(0.5), [ROWS, ROWS], SIGNS),
    given(nn.CosineEmbeddingLoss(0.1), [ROWS, ROWS], SIGNS[:, 0]),
    (nn.TripletMarginLoss(swap=True), ROWS, ROWS, ROWS),
    (nn.TripletMarginWithDistanceLoss(), ROWS, ROWS, ROWS),
)

FUNCTIONS = table(
    calls("log1p", lambda x: x.log1p() * 1e6, TINY),
    calls("log1p", lambda x: x.abs().log1p(), LARGE),
    calls("expm1", lambda x: x.expm1() * 1e6, TINY),
    calls("expm1", torch.expm1, KINKS),
    calls("logsumexp", lambda x: x.logsumexp(0), LARGE * 10),
    calls("logaddexp", torch.logaddexp, LARGE * 10, LARGE.flip(0) + 900),
    calls("logaddexp", torch.logaddexp, TIES, TIES.flip(0)),
    calls("logaddexp2", torch.logaddexp2, LARGE * 10, LARGE.flip(0) + 900),
    calls("logcumsumexp", lambda x: x.logcumsumexp(0), LARGE * 2),
    calls("log_of_sigmoid", lambda x: x.sigmoid().log(), LARGE[1:]),
    calls("logit", lambda x: x.logit(0.2), CHANCES),
    calls("xlogy", torch.xlogy, CHANCES, CHANCES.flip(0)),
    calls("clamp", lambda x: x.clamp(-1, 3) + x.clamp_min(0) + x.clamp_max(1), KINKS),
    calls("clamp", torch.clamp, TIES, TIES.flip(0), TIES.flip(0) + 1),
    calls("clamp_min", torch.clamp_min, TIES, TIES.flip(0)),
    calls("relu_then_clamp", lambda x: x.relu().clamp(max=3), KINKS),
    calls("maximum", lambda x, y: (x.maximum(y), torch.min(x, y)), TIES, TIES.flip(0)),
    calls("max", lambda x: (x.max(), x.amax(1), *x.max(1), x.min(0, keepdim=True).values), TIES),
    calls("abs", torch.abs, KINKS),
    calls("norm", lambda x: (x.norm(dim=1), x.norm(1, 1), x.norm(torch.inf, 1)), TIES),
    calls("norm", lambda x: x.norm(3, 1), ROWS),
    calls("normalize", lambda x: F.normalize(x, eps=0.1), TIES),
    calls("std", lambda x: x.std(1), TIES),
    calls("var", lambda x: (x.var(1), *torch.var_mean(x, 0, correction=0)), ROWS),
    calls("sort", lambda x: (x.sort().values, x.topk(2).values), ROWS),
    calls("prod", lambda x: x.prod(1), TIES),
    calls("gumbel_softmax", partial(F.gumbel_softmax, hard=True), ROWS),
)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, rate):
        context.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(context, dy):
        return -context.rate * dy, None


class Binary(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.sign() * scale

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, dy):
        x, _ = context.saved_tensors
        dx = dy.clone()
        dx[x.abs() > 1] = 0
        return dx.clamp(-0.5, 0.5), (dy * x.sign()).mean(0)


def under(context):
    def step(self, x):
        with context():
            target = self.student(x).tanh()
        return self.student(x) * target.clone()

    return step


def centered(self, x):
    y = self.student(x)
    if self.training:
        with torch.no_grad():
            self.center.mul_(0.5).add_(y.mean(0), alpha=0.5)
    return y - self.center


def assigned(self, x):
    y = self.student(x) - self.center
    if self.training:
        self.center = 0.9 * self.center + 0.1 * y.detach().mean(0)
    return y


def through_data(self, x):
    if not self.training:
        return x - self.center
    self.center.data = x.data.mean(0)
    self.count.data += 1
    return x * self.count


def averaged(self, x):
    for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
        if self.training:
            teacher.data.lerp_(student.data, 0.25)
    return self.student(x) * self.teacher(x)


def drop_path(self, x):
    y = self.student(x)
    if self.training:
        y = y * y.new_empty(y.shape[0], 1).bernoulli_(0.6).div_(0.6)
    return x + y


def rounded_in_place(x):
    x.data.round_()
    return x * x


def stateful(step, **options):
    return step.__name__, Case(Stateful(step, **options), ROWS)


IDIOMS = table(
    calls("detach", lambda x: x + (x.round() - x).detach(), ROWS),
    calls("data", lambda x: x * x.data, ROWS),
    calls("detach_", lambda x: x * x.tanh().detach_(), ROWS),
    calls("tensor", lambda x: x * torch.tensor(x), ROWS),
    calls("rounded_in_place", rounded_in_place, ROWS),
    calls("reversed", lambda x: Reversed.apply(x.tanh(), 0.5) * x, ROWS),
    calls("binary", Binary.apply, ROWS, (4,)),
    calls("checkpoint", lambda x: checkpoint(torch.tanh, x, use_reentrant=True), ROWS),
    calls("checkpoint", lambda x: checkpoint(torch.tanh, x, use_reentrant=False), ROWS),
    calls("noise", lambda x: x * torch.randn_like(x) + torch.rand(4) * x, ROWS),
    calls(
        "noise",
        lambda x: x * torch.empty_like(x).uniform_(1, 2).mul(torch.randint(1, 4, (4,))),
        ROWS,
    ),
    calls(
        "noise", lambda x: x * torch.empty_like(x).normal_(1, 2) * torch.bernoulli(CHANCES), ROWS
    ),
    ("no_grad", Case(Stateful(under(torch.no_grad)), ROWS)),
    ("inference_mode", Case(Stateful(under(torch.inference_mode)), ROWS)),
    ("branch", Case(Stateful(lambda m, x: m.student(x) if m.training else m.teacher(x)), ROWS)),
    *map(stateful, (centered, assigned, through_data, averaged, drop_path)),
    stateful(centered, persistent=False),
)

GROUPS = {
    "activations": ACTIVATIONS,
    "products": PRODUCTS,
    "windows": WINDOWS,
    "modes": MODES,
    "losses": LOSSES,
    "functions": FUNCTIONS,
    "idioms": IDIOMS,
}
