import mlx.core as mx

from mtplx.engine.sequence import NO_DRAFT, Draft


class Scripted:
    """Drafts the true text, except at the positions that `wrong` picks."""

    def __init__(self, truth, wrong=lambda position: False, length=lambda position: 4):
        self.truth, self.wrong, self.length = truth, wrong, length

    def propose(self, sequences, limits):
        return [self._draft(s) if s.decoding and s.room else NO_DRAFT for s in sequences]

    def _draft(self, sequence):
        start = len(sequence.tokens)
        positions = range(start, start + min(sequence.room, self.length(start)))
        # Past the end of the reply it goes on with anything, which must never be emitted.
        truth = [self.truth[p] if p < len(self.truth) else 65 for p in positions]
        tokens = [
            (t + p) % 255 if self.wrong(p) else t for t, p in zip(truth, positions, strict=True)
        ]
        return Draft(mx.array(tokens, mx.int32), ("scripted",) * len(tokens))

    def commit(self, sequences, verdicts):
        pass
