"""The acceptance rate that first drafts lose to the shortlist and to a head with fewer bits.

python benchmarks/draft_output.py [pack ...]

Every method drafts at the same positions and is scored against the target model's own choice
there. English prose and code are the target model's replies. It writes poor French and Chinese,
so it reads fixed passages in those. A head's own draft vocabulary and copy bonuses are not used.
The target model's own hidden states stand in for a very good head.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mtplx
from mtplx.bench import workloads
from mtplx.commands.output import print_table
from mtplx.kernels.interface import Span, to_numpy
from mtplx.kernels.sampling import SamplingParams, noise_key
from mtplx.model import Model
from mtplx.models.families import family_for
from mtplx.models.heads.base import Head
from mtplx.models.heads.mtp import MtpHead
from mtplx.models.heads.shortlist import BITS, SHORTLIST_SIZE, Shortlist
from mtplx.models.target import ForwardBatch
from mtplx.training.teacher import Teacher

REPLY_TOKENS = 160
SHORTLIST_SIZES = (512, 1024, SHORTLIST_SIZE)
FIRST_IDS = 8192
SEEDS = 4  # sampled draws at each position
HEAD_BITS = (8, 6, 5, 4)
TARGET, WHOLE = "target model", "whole"
SAMPLED = SamplingParams(temperature=0.6, top_k=20, top_p=0.95, min_p=0.0, key=0)

FRENCH = {
    "Raconte une journée de marché dans un village.": (
        "Le samedi, la place du village se réveille bien avant le lever du soleil. Les maraîchers "
        "déchargent leurs cageots de poireaux, de carottes et de pommes de terre, pendant que le "
        "boulanger sort sa première fournée. Vers huit heures, les habitués arrivent avec leurs "
        "paniers. Ils connaissent chaque marchand par son prénom et prennent le temps de demander "
        "des nouvelles de la famille. Le poissonnier, qui a roulé toute la nuit depuis la côte, "
        "annonce ses prix d'une voix forte. À midi, il ne reste presque plus rien sur les étals. "
        "On replie les bâches, on balaie les pavés, et ceux qui ne sont pas pressés se retrouvent "
        "à la terrasse du café pour parler de la pluie, des récoltes et des prochaines élections."
    ),
    "Explique comment fonctionne un vaccin.": (
        "Un vaccin apprend au système immunitaire à reconnaître un microbe sans provoquer la "
        "maladie. Il contient une forme affaiblie de ce microbe, un fragment de sa surface ou les "
        "instructions nécessaires pour fabriquer ce fragment. Après l'injection, certaines "
        "cellules présentent la substance étrangère aux globules blancs, qui se multiplient et "
        "produisent des anticorps. La plupart disparaissent au bout de quelques semaines, mais "
        "des cellules de mémoire restent dans l'organisme pendant des années. Si le véritable "
        "microbe se présente un jour, la réponse est beaucoup plus rapide et plus efficace. "
        "Lorsqu'une grande partie de la population est protégée, la maladie circule moins, ce "
        "qui protège aussi les personnes qui ne peuvent pas être vaccinées."
    ),
    "Écris une lettre pour signaler une panne de chauffage.": (
        "Madame, Monsieur,\n\nJe suis locataire de l'appartement situé au troisième étage de votre "
        "immeuble depuis le mois de septembre. Je vous écris parce que le chauffage ne fonctionne "
        "plus depuis lundi dernier. La température ne dépasse pas quatorze degrés dans les "
        "chambres, et nous n'avons plus d'eau chaude le matin. J'ai déjà laissé deux messages au "
        "gardien, qui sont restés sans réponse. Je vous serais reconnaissante de bien vouloir "
        "envoyer un technicien dans les plus brefs délais. Je suis disponible tous les jours à "
        "partir de seize heures, et ma voisine possède un double des clés. Dans l'attente de "
        "votre réponse, je vous prie d'agréer mes salutations distinguées."
    ),
}
CHINESE = {
    "请介绍一下茶叶是怎样制作的。": (
        "茶叶的制作从采摘开始。每年春天，茶农在清晨上山，只采最嫩的芽和叶。"
        "鲜叶运回以后，要先摊开放置几个小时，让一部分水分慢慢蒸发。"
        "制作绿茶时，师傅用高温的铁锅翻炒叶片，使它保持原来的颜色和清香。"
        "红茶的做法不同，叶片经过揉捻之后，还要在温暖潮湿的房间里发酵。"
        "最后一步是烘干，这样茶叶才能长期保存。同一棵树上的叶子，"
        "因为加工方法不同，可以有完全不一样的味道。"
    ),
    "为什么城市需要公共交通？": (
        "随着城市人口不断增加，道路变得越来越拥挤。如果每个人都开车上班，"
        "不但浪费时间，而且会造成严重的空气污染。一列地铁可以同时运送上千名乘客，"
        "占用的土地却很少。对于老人、学生和收入不高的家庭来说，"
        "便宜可靠的公交车是他们去医院、学校和工作地点的主要方式。"
        "因此，政府在规划新的住宅区时，应该先考虑车站的位置，"
        "让居民步行十分钟就能坐上车。"
    ),
    "写一段关于第一次做饭的回忆。": (
        "我第一次做饭是在十二岁那年的暑假。那天父母都要加班，家里只有我和弟弟。"
        "我打开冰箱，找到三个鸡蛋和两个西红柿，就学着妈妈的样子点上了火。"
        "油一热，我就慌了，把蛋壳也掉进了锅里，后来又不小心放了两次盐。"
        "弟弟一边喝水，一边说很好吃。晚上妈妈回来，看见乱七八糟的厨房，"
        "什么也没有说，只是笑着把剩下的菜吃完了。直到今天，我还记得她当时的表情。"
    ),
}


class Text(NamedTuple):
    prompt: list[int]
    reply: list[int]


def rounded_head(model: Model, bits: int) -> Head:
    """The pack's 8-bit head, with its matrices rounded to `bits` in groups of 64."""
    head = model.loaded.head
    assert isinstance(head, MtpHead)
    weights = head.recipe.source.load()
    for stem in [name.removesuffix("scales") for name in weights if name.endswith(".scales")]:
        packed, scales, biases = (weights.pop(stem + p) for p in ("weight", "scales", "biases"))
        matrix = mx.dequantize(packed, scales, biases, group_size=64, bits=8).astype(mx.float32)
        if bits < 8:
            matrix = mx.dequantize(*mx.quantize(matrix, 64, bits), group_size=64, bits=bits)
        weights[stem + "weight"] = matrix
    recipe = replace(head.recipe, load_weights=lambda source: weights)
    family = family_for(model.files.checkpoint.config)
    # The CPU kernels then hold the rounded values in 8 bits.
    return MtpHead(recipe, model.platform, family.quantization(8))


def hidden_states(model: Model, heads: list[Head], text: Text) -> list[mx.array]:
    """What the target model and then each head hand to the output layer, to predict each token
    of the reply after its first. Each is [positions, width]."""
    target, start = model.loaded.target, len(text.prompt)
    tokens = mx.array(text.prompt + text.reply[:-1])
    span, layers = Span(target.new_cache(), len(tokens), 0), heads[0].hidden_layers if heads else ()
    hidden = target.forward(ForwardBatch(tokens, [span], hidden_layers=layers)).hidden
    assert hidden
    found = [hidden.final[start:]]
    for head in heads:
        states, cache = head.read(hidden), head.new_cache(span.cache)
        head.fill(tokens[1:start], states[: start - 1], [Span(cache, start - 1, 0)])
        rows: list[Any] = []
        for row in range(start, len(tokens)):
            step = head.step(
                tokens[row : row + 1], states[row - 1 : row], [Span(cache, 1, row - 1)]
            )
            rows.append(step.features)
        found.append(mx.concatenate(rows))
    mx.eval(found)
    if any(mx.array_equal(one, other) for one, other in pairwise(found)):
        raise RuntimeError("Two heads give the same states, so their rounding had no effect.")
    return found


class BatchedShortlist:
    """The candidates of a `Shortlist` for many rows at once, in NumPy, because MLX's quantized
    matmul is slow on a CPU. Each use checks its first row against the class itself."""

    def __init__(self, matrix: Any) -> None:
        # The copy gets groups of 128, as on the large models, if 128 divides the width. The added
        # columns repeat the first ones, and meet zeros in the hidden state.
        self._padding = [(0, 0), (0, -matrix.shape[1] % 128)]
        output = nn.Linear(1, 1, bias=False)
        output.weight = mx.array(np.pad(matrix, self._padding, mode="wrap"))
        self._shortlist = low = Shortlist(output)
        rows = mx.dequantize(low.weight, low.scales, low.biases, low.group_size, BITS)
        self._matrix = to_numpy(rows)

    def candidates(self, hidden: Any) -> dict[int, Any]:
        """For each shortlist size, token ids as [positions, size]."""
        padded = mx.array(np.pad(hidden, self._padding))
        scores, found = to_numpy(self._shortlist.undo_whitening(padded)) @ self._matrix.T, {}
        for size in SHORTLIST_SIZES:
            buckets = scores.reshape(len(hidden), -1, size)
            found[size] = buckets.argmax(axis=1) * size + np.arange(size)
        _, ids = self._shortlist(padded[:1])
        if np.mean(to_numpy(ids) == found[SHORTLIST_SIZE][0]) < 0.995:  # near ties may differ
            raise RuntimeError("NumPy's candidates differ from those of the Shortlist class.")
        return found


def choices(model: Model, logits: Any, first_position: int, share: float = 1.0) -> Any:
    """The greedy token and then one sampled for each seed, as [positions, 1 + SEEDS]. A draft
    has the target model's noise, at a `share` of its temperature."""
    positions, array = range(first_position, first_position + len(logits)), mx.array(logits)
    sampled = SAMPLED._replace(temperature=SAMPLED.temperature * share)
    columns = [logits.argmax(axis=-1)]
    for seed in range(SEEDS):
        params = [sampled._replace(key=noise_key(seed, position)) for position in positions]
        columns.append(to_numpy(model.platform.sampler.sample(array, params)[0]))
    return np.stack(columns, axis=1)


def keep_only(logits: Any, ids: Any) -> Any:
    kept = np.full_like(logits, -np.inf)
    np.put_along_axis(kept, ids, np.take_along_axis(logits, ids, -1), -1)
    return kept


def first_ids_and_context(logits: Any, text: Text) -> Any:
    kept, tokens = logits.copy(), text.prompt + text.reply
    left_out = np.arange(logits.shape[1]) >= FIRST_IDS
    left_out[text.prompt] = False
    for row in range(len(logits)):
        left_out[tokens[len(text.prompt) + row]] = False
        kept[row, left_out] = -np.inf
    return kept


class Comparison:
    """Each method's results at the positions of one kind of text."""

    def __init__(self) -> None:
        self.accepted: dict[tuple[str, str], list[Any]] = defaultdict(list)
        self.top_kept: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def rows(self) -> Iterator[dict[str, str]]:
        """Changes are in points, from the whole layer (with the 8-bit head, for every head)."""
        for method, parts in self.accepted.items():
            states, layer = method
            baseline = (states if states == TARGET else f"{HEAD_BITS[0]}-bit head", WHOLE)
            accepted = 100.0 * np.concatenate(parts)
            change = accepted - 100.0 * np.concatenate(self.accepted[baseline])
            row = {"states": states, "output_layer": layer, "positions": str(len(accepted))}
            row["top_token_kept"] = f"{np.concatenate(self.top_kept[method]).mean():.1%}"
            for name, columns in (("greedy", slice(1)), ("sampled", slice(1, None))):
                paired = change[:, columns].mean(axis=1)  # a position's seeds count as one sample
                error = paired.std(ddof=1) / np.sqrt(len(paired))
                row[name] = f"{accepted[:, columns].mean():.1f}%"
                row[f"{name}_change"] = f"{paired.mean():+.2f} ± {error:.2f}"
            yield row


def texts_by_kind(model: Model) -> dict[str, list[Text]]:
    texts: dict[str, list[Text]] = {}
    for kind, prompts in (("English", workloads.PROSE), ("code", workloads.CODE)):
        texts[kind] = []
        for seed, prompt in enumerate(prompts):
            reply = model.generate(prompt, max_tokens=REPLY_TOKENS, temperature=0.6, seed=seed)
            texts[kind].append(Text(model.encode(prompt), reply.tokens))
    for kind, passages in (("French", FRENCH), ("Chinese", CHINESE)):
        texts[kind] = [
            Text(model.encode(prompt), model.loaded.tokenizer.encode(passage, False))
            for prompt, passage in passages.items()
        ]
    return texts


def measure(model: Model, texts: dict[str, list[Text]]) -> Iterator[dict[str, str]]:
    loaded = model.loaded
    all_ids = mx.arange(loaded.vocabulary_size)
    matrix = to_numpy(
        Teacher.of(model.loaded).operations.output_rows(
            Teacher.of(model.loaded).target.output, all_ids
        )
    )
    shortlist = BatchedShortlist(matrix)
    heads = {f"{bits}-bit head": rounded_head(model, bits) for bits in HEAD_BITS if loaded.head}
    draft_temperature = model.options().speculation.draft_temperature
    position = 0  # counted over all texts, so that no two positions share their noise
    for kind, of_kind in texts.items():
        comparison = Comparison()
        for text in of_kind:
            states = [to_numpy(x) for x in hidden_states(model, list(heads.values()), text)]
            wanted = choices(model, states[0] @ matrix.T, position)
            for name, hidden in zip([TARGET, *heads], states, strict=True):
                logits = hidden @ matrix.T
                methods = {WHOLE: logits}
                in_detail = name in (TARGET, f"{HEAD_BITS[0]}-bit head")
                for size, ids in shortlist.candidates(hidden).items():
                    if in_detail or size == SHORTLIST_SIZE:
                        methods[f"shortlist of {size}"] = keep_only(logits, ids)
                if in_detail:
                    methods[f"first {FIRST_IDS} and context"] = first_ids_and_context(logits, text)
                share = 1.0 if name == TARGET else draft_temperature
                for layer, kept in methods.items():
                    drafts = choices(model, kept, position, share)
                    comparison.accepted[name, layer].append(drafts == wanted)
                    comparison.top_kept[name, layer].append(drafts[:, 0] == logits.argmax(axis=-1))
            position += len(wanted)
        for row in comparison.rows():
            yield {"text": kind} | row


def main() -> None:
    for name in sys.argv[1:] or ["smollm2-135m", "smollm2-360m"]:
        model = mtplx.load(name, quantize="8")
        rows = list(measure(model, texts_by_kind(model)))
        print(name)
        print_table(rows, list(rows[0]))


if __name__ == "__main__":
    main()
