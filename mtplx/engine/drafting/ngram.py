"""Drafts by lookup: find the longest suffix that came before, and copy what followed it.

It looks in the sequence's own tokens, and in the recent replies that the prefix cache keeps. The
two matches vote on each draft token, and so does the head where the host has read its confidences.
"""

from collections.abc import Sequence as Items
from dataclasses import dataclass

from mtplx.engine.caching.ngram_index import MAX_MATCH, NgramIndex
from mtplx.engine.caching.ngram_store import BOUNDARY, NgramStore
from mtplx.engine.caching.prefix_cache import PrefixCache
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import Draft, Guess, LookupDrafter
from mtplx.engine.drafting.votes import Vote, Voter, VoteWeights
from mtplx.engine.sequence import Sequence

MIN_SURVIVAL = 0.05  # a guess ends where so little chance is left that it is all right


@dataclass(slots=True)
class Cursor:
    """Where some text's end matches in one index; see `NgramMatch`."""

    voter: Voter
    source: NgramIndex
    length: int
    end: int
    token: int = BOUNDARY  # what it last voted for, if anything


class Lookahead:
    """The matches for a sequence followed by draft tokens."""

    def __init__(self, cursors: list[Cursor], tokens: list[int]) -> None:
        self._cursors = [Cursor(each.voter, each.source, each.length, each.end) for each in cursors]
        self._drafted: list[int] = []
        self._context = tokens[-MAX_MATCH:]
        self.votes = _votes_of(self._cursors, ())  # on the next token

    def append(self, token: int, search: bool) -> None:
        """A match that `token` breaks is dropped, or with `search` another is looked for."""
        self._context.append(token)
        self._drafted.append(token)
        cursors, self._cursors = self._cursors, []
        for cursor in cursors:
            if cursor.token == token:
                cursor.length += 1
                cursor.end += 1
            elif search:
                cursor.length, cursor.end = cursor.source.find(self._context)
            else:
                continue
            self._cursors.append(cursor)
        self.votes = _votes_of(self._cursors, self._drafted)


class NgramState:
    def __init__(self) -> None:
        self.index = NgramIndex()  # of the sequence's own tokens
        self.store: NgramStore | None = None
        self.reply_start = 0  # the tokens from here on are shared when the sequence is released
        self._cursors: list[Cursor] = []  # in its own index, and then in the shared one
        self._weights = VoteWeights()
        self._head_votes: list[Vote] = []  # on the tokens that have not been read yet

    def look_ahead(self, tokens: list[int]) -> Lookahead:
        """Start a draft at the sequence's end."""
        self._catch_up(tokens)
        return Lookahead(self._cursors, tokens)

    def _catch_up(self, tokens: list[int]) -> None:
        if not self._cursors:
            self.index.extend(tokens[len(self.index.tokens) :])
            self._search(tokens)
        self._read_all(tokens)
        if self.store and self._cursors[-1].source is not self.store.shared:
            self._search(tokens)

    def rest(self, tokens: list[int]) -> None:
        """Test the last guess, and drop the matches. After some rounds without a guess, one search
        is quicker than following them token by token."""
        if self._cursors:
            self._read_all(tokens)
            self._cursors, self._head_votes = [], []

    def first_chance(self, tokens: list[int]) -> float:
        """That of the first token of a guess."""
        self._catch_up(tokens)
        return max(self._weights.chances(_votes_of(self._cursors, ())).values(), default=0.0)

    def guess(self, ahead: Lookahead, max_tokens: int, head_votes: Items[Vote] = ()) -> Guess:
        """Choose the likeliest token at each position in turn. The head votes on a position only if
        its tokens were chosen at all earlier ones."""
        self._head_votes = list(head_votes)
        tokens: list[int] = []
        chances: list[float] = []
        survival = 1.0
        while len(tokens) < max_tokens and survival > MIN_SURVIVAL:
            candidates = self._weights.chances([*ahead.votes, *head_votes[:1]])
            if not candidates:
                break
            token = max(candidates, key=candidates.__getitem__)
            tokens.append(token)
            chances.append(candidates[token])
            survival *= candidates[token]
            is_from_head = bool(head_votes) and head_votes[0].token == token
            ahead.append(token, search=is_from_head)
            head_votes = head_votes[1:] if is_from_head else ()
        return tokens, chances

    def _read_all(self, tokens: list[int]) -> None:
        for position in range(len(self.index.tokens), len(tokens)):
            self._read(tokens[max(0, position + 1 - MAX_MATCH) : position + 1])

    def _read(self, context: list[int]) -> None:
        """Take in the last token of `context`. It tests a guess, whether or not that was sent."""
        token, head_votes = context[-1], self._head_votes
        self._weights.observe([*_votes_of(self._cursors, ()), *head_votes[:1]], token)
        self._head_votes = head_votes[1:] if head_votes and head_votes[0].token == token else []
        self.index.extend([token])
        for cursor in self._cursors:
            cursor.length, cursor.end = cursor.source.follow(cursor.length, cursor.end, context)

    def _search(self, tokens: list[int]) -> None:
        sources = {Voter.OWN_TEXT: self.index}
        if self.store:
            sources[Voter.OTHER_REPLIES] = self.store.shared
        self._cursors = [Cursor(voter, each, *each.find(tokens)) for voter, each in sources.items()]


class NgramDrafter(LookupDrafter[NgramState]):
    def new_state(self, sequence: Sequence) -> NgramState:
        return NgramState()

    def load_from(self, sequence: Sequence, prefix_cache: PrefixCache) -> None:
        state = self.states[sequence]
        state.store, state.reply_start = prefix_cache.ngrams, len(sequence.tokens)
        state.index = state.store.take(sequence.tokens)

    def save_to(self, sequence: Sequence, prefix_cache: PrefixCache) -> None:
        state = self.states[sequence]
        state.index.extend(sequence.tokens[len(state.index.tokens) :])
        prefix_cache.ngrams.put(state.index, state.reply_start)

    def guess(self, sequence: Sequence, state: NgramState, max_tokens: int) -> Guess:
        return state.guess(state.look_ahead(sequence.tokens), max_tokens)

    def guess_after(
        self, sequence: Sequence, state: NgramState, drafted: list[int], max_tokens: int
    ) -> Guess:
        ahead = state.look_ahead(sequence.tokens)
        for token in drafted:
            ahead.append(token, search=True)
        return state.guess(ahead, max_tokens)

    def skips_round(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """Where the head only adds its vote to a guess, it is asked first if it is more often right
        about the first token, by more than the price of its step. Without the head, there is no
        guess unless its first token could pay for a row."""
        state = self.states[sequence]
        if not budget.lookup_depth:
            state.rest(sequence.tokens)
            return True
        if not budget.depth:
            return state.first_chance(sequence.tokens) < budget.min_copy_chance()
        if not budget.estimator:
            return False
        return budget.head_rates[0] - state.first_chance(sequence.tokens) > budget.step_price

    def continue_draft(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """Where confidences decide the depth, the matches vote on the head's tokens too. They may
        bring back one that it dropped, or put their own in the place of one."""
        if not (budget.estimator and draft.head_tokens):
            return super().continue_draft(sequence, budget, draft)
        confidences = budget.above_threshold(draft.read_confidences(self.model.platform.device))
        head_votes = [
            Vote.of_head(token, budget.estimator.chance(confidence))
            for token, confidence in zip(draft.head_tokens, confidences, strict=False)
        ]
        state = self.states[sequence]
        ahead = state.look_ahead(sequence.tokens)
        tokens, chances = state.guess(ahead, budget.lookup_depth, head_votes)
        count, gain = budget.copy_length(budget.above_threshold(chances))
        if count < budget.n_min:
            return draft
        return draft.replaced_by(tokens[:count], self.source)._replace(gain=gain)


def _votes_of(cursors: list[Cursor], drafted: Items[int]) -> list[Vote]:
    """Each match votes for what followed it. One that reaches the end of the sequence is a loop,
    which goes on through the tokens that have been `drafted`."""
    votes = []
    for cursor in cursors:
        cursor.token, tokens, end = BOUNDARY, cursor.source.tokens, cursor.end
        if cursor.length:
            cursor.token = tokens[end] if end < len(tokens) else drafted[end - len(tokens)]
        if cursor.token != BOUNDARY:
            votes.append(Vote.of_match(cursor.token, cursor.voter, cursor.length))
    return votes
