"""Reuse what a prompt shares with earlier ones, from memory and from disk."""

import logging
from collections import OrderedDict
from typing import Any

import mlx.core as mx
import numpy as np

from mtplx.engine.caching.budget import MemoryBudget
from mtplx.engine.caching.disk import DiskStore
from mtplx.engine.caching.prefix_tree import Match, Node, least_missed, matches, new_root
from mtplx.engine.sequence import Sequence
from mtplx.kernels.interface import Arrays, Run
from mtplx.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MIN_TOKENS = 48  # shorter prefixes are quicker to compute than to keep
MIN_ON_DISK = 256
MAX_STATES = 8  # along one conversation
MAX_NODES = 2048
MAX_REPLY_HEADER_TOKENS = 32  # tokens of a reply's own header
ENTRIES, STATE = ".entries", ".state"


class PrefixCache:
    def __init__(self, budget: MemoryBudget, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stateful = tokenizer, budget.footprint.fixed > 0
        # By how many caches a sequence has, since one without the head's cannot serve one with it.
        self._roots = {count: new_root(f"root{count}") for count in (1, 2)}
        self._nodes: OrderedDict[str, Node] = OrderedDict()  # the least recently used first
        self._memory: OrderedDict[str, Arrays] = OrderedDict()
        self.disk: DiskStore | None = None
        # Half at most, so that memory is not filled to the brim with what may never be used.
        self._most = self._capacity = budget.caches // 2
        self.used = 0

    def attach(self, disk: DiskStore) -> None:
        self.disk = disk
        children: dict[object, list[tuple[str, Any]]] = {}
        for name, notes in disk.notes(ENTRIES).items():
            children.setdefault(isinstance(notes, dict) and str(notes.get("parent")), []).append(
                (name, notes)
            )
        known = list(self._roots.values())
        for parent in known:
            for name, notes in children.get(parent.name, ()):
                try:
                    node = Node(parent, int(notes["start"]), np.array(notes["tokens"], np.int32))
                except (KeyError, TypeError, ValueError, OverflowError):
                    node = parent
                if node.name + ENTRIES == name:  # the name is a hash of all that was noted
                    known.append(self._adopt(node))
                else:
                    disk.delete(name)

    def resume(self, sequence: Sequence) -> None:
        """Fill a new sequence's caches as far as can be, and plan where its prefill pauses."""
        tokens, root = np.array(sequence.tokens, np.int32), self._roots[len(sequence.caches.layers)]
        while True:
            found = list(matches(root, tokens))
            usable = [m for m in found if m.node is root or self._can_resume(m)]
            best = max(usable, key=lambda match: match.length)
            if best.length < MIN_TOKENS or self._restore(best, sequence):
                break
        nearest = max(found, key=lambda match: (match.length, match.whole))
        if self._stateful:
            sequence.snapshot_positions = self._snapshot_positions(
                tokens, sequence.cached, nearest.length
            )
        if not sequence.stats.generated_tokens:
            sequence.stats.cached_tokens = sequence.cached
            self._explain(tokens, sequence.cached, nearest)

    def _can_resume(self, match: Match) -> bool:
        return not self._stateful or (match.whole and self._has(match.node.name + STATE))

    def _restore(self, match: Match, sequence: Sequence) -> bool:
        """False if something has gone missing, which is then no longer offered."""
        path = match.node.path()
        stops, runs = [node.start for node in path[1:]] + [match.length], []
        for node, stop in zip(path, stops, strict=True):
            if (entries := self._get(node.name + ENTRIES)) is None:
                self._remove(node)
                return False
            runs.append(Run(node.start, stop, entries))
        if (state := self._get(match.node.name + STATE) if self._stateful else {}) is None:
            return False
        sequence.caches.restore(runs, state)
        mx.eval(sequence.caches.arrays())
        sequence.cached = match.length
        self._touch(match.node)
        self.shrink(self._capacity)
        return True

    def _boundaries(self, tokens: Any) -> list[int]:
        return list(map(int, np.flatnonzero(tokens == self._tokenizer.turn_token)))

    def _snapshot_positions(self, tokens: Any, cached: int, parted: int) -> list[int]:
        """Where later prompts are likely to part from this one: after the system prompt, before
        the last message, before the reply (whose reasoning may be dropped), and where this one
        parted from the others."""
        starts, end = self._boundaries(tokens), len(tokens) - 1
        wanted = {*starts[1:2], *starts[-2:]}
        if not starts or end - starts[-1] > MAX_REPLY_HEADER_TOKENS:
            wanted.add(end)
        if parted - cached >= MIN_ON_DISK:
            wanted.add(parted)
        return sorted(pause for pause in wanted if pause > cached and pause >= MIN_TOKENS)

    def _explain(self, tokens: Any, reused: int, nearest: Match) -> None:
        """Positions only: prompts stay out of the log."""
        shared = nearest.length + bool(nearest.node.parent)
        if len(tokens) <= MIN_TOKENS or (
            reused and ((nearest.whole and reused == nearest.length) or shared == len(tokens))
        ):
            return
        message = sum(start < shared for start in self._boundaries(tokens))
        where = f"token {shared}" + (f", in message {message}" if message else "")
        why = f"it differs from the nearest cached prompt at {where}"
        if not nearest.node.parent:
            why = "no cached prompt begins as it does"
        elif nearest.whole:
            why = f"the snapshot at {where} was evicted"
        elif self._stateful and reused < nearest.length:
            why += ", and this model resumes only from a snapshot"
        log.info("Prefix cache miss: reused %d of %d tokens; %s", reused, len(tokens), why)

    def store(self, sequence: Sequence) -> None:
        if sequence.cached < MIN_TOKENS:
            return
        tokens = np.array(sequence.tokens[: sequence.cached + 1], np.int32)
        found = matches(self._roots[len(sequence.caches.layers)], tokens)
        node, start = nearest = max(found, key=lambda match: (match.length, match.whole))
        known = start == sequence.cached
        if not (known and self._can_resume(nearest)):
            entries, state = sequence.caches.snapshot(start)
            if not (known and nearest.whole):
                node = self._adopt(Node(node, start, tokens[start:].copy()))
                self._put(node.name + ENTRIES, entries)
            if self._stateful:
                self._put(node.name + STATE, state)
                self._thin(node)
            self._persist(node)
        self._touch(node)
        self.shrink(self._capacity)

    def _thin(self, end: Node) -> None:
        held = [node for node in end.path() if self._has(node.name + STATE)]
        held.sort(key=lambda node: node.stop)
        if len(held) > MAX_STATES:
            self._delete(held[least_missed([node.stop for node in held])].name + STATE)

    def _persist(self, end: Node) -> None:
        if self.disk and end.stop >= MIN_ON_DISK:
            for node in end.path():
                assert node.parent
                for name in (node.name + ENTRIES, node.name + STATE):
                    if name in self._memory and not self.disk.has(name):
                        notes = {
                            "parent": node.parent.name,
                            "start": node.start,
                            "tokens": node.tokens.tolist(),
                        }
                        self.disk.write(
                            name, notes if name.endswith(ENTRIES) else {}, self._memory[name]
                        )

    def shrink(self, room: int) -> None:
        """Use at most `room` bytes of memory from now on."""
        self._capacity = min(self._most, room)
        while self._memory and self.used > self._capacity:
            name = next(iter(self._memory))
            self._evict(name)
            if name.endswith(ENTRIES) and not self._has(name):
                self._remove(self._nodes[name.removesuffix(ENTRIES)])
        while len(self._nodes) > MAX_NODES:
            self._remove(next(iter(self._nodes.values())))

    def _touch(self, end: Node) -> None:
        """Parents last, so that nothing is evicted before what builds on it."""
        nodes = end.path()[::-1]
        for node in nodes:
            self._nodes.move_to_end(node.name)
        for name in [end.name + STATE, *(node.name + ENTRIES for node in nodes)]:
            if name in self._memory:
                self._memory.move_to_end(name)
            if self.disk:
                self.disk.touch(name)

    def _adopt(self, node: Node) -> Node:
        assert node.parent
        node.parent.children.append(node)
        self._nodes[node.name] = node
        return node

    def _remove(self, top: Node) -> None:
        assert top.parent
        top.parent.children.remove(top)
        for node in top.family():
            del self._nodes[node.name]
            self._delete(node.name + ENTRIES)
            self._delete(node.name + STATE)

    def _has(self, name: str) -> bool:
        return name in self._memory or bool(self.disk and self.disk.has(name))

    def _get(self, name: str) -> Arrays | None:
        if name not in self._memory and self.disk and (arrays := self.disk.read(name)) is not None:
            self._put(name, arrays)
        return self._memory.get(name)

    def _put(self, name: str, arrays: Arrays) -> None:
        mx.eval(arrays)
        self._evict(name)
        self._memory[name] = arrays
        self.used += sum(array.nbytes for array in arrays.values())

    def _evict(self, name: str) -> None:
        if self.disk:
            self.disk.wait(name)  # its memory is not free before it is written
        self.used -= sum(array.nbytes for array in self._memory.pop(name, {}).values())

    def _delete(self, name: str) -> None:
        self._evict(name)
        if self.disk:
            self.disk.delete(name)
