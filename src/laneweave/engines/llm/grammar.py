"""The grammar of a completion as a deterministic finite automaton. It constrains decoding and parses the result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.vocabulary import DIGITS, Tokens, Vocabulary
from laneweave.model.categories import KNOWN_CATEGORIES

ANY_COORDINATE = -2
"""The symbol that represents all coordinate tokens."""
REJECT_STATE, ACCEPT_STATE, START_STATE = range(3)
_NO_ACTION, _READ_X, _READ_Y, _END_LINE, _START_LINE = range(5)
"""Parser actions. The action that starts a line is ``_START_LINE + category_id``."""


class _Transition(NamedTuple):
    action: int
    target: _State


_State = dict[int, _Transition]
"""Transitions by symbol."""


class Grammar:
    """Accepts any number of lines, each a category and at least two points, followed by the end token.

    Attributes:
        symbols: The S tokens that can occur in a completion, of which the last is ``ANY_COORDINATE``.
        next_states: The (state count, S) transition table.
        min_tokens_to_accept: For each state, the shortest path to ``ACCEPT_STATE``, or infinity.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        accept_state: _State = {}
        states = [{}, accept_state, self._build_start_state(accept_state)]
        state_indices = {id(state): index for index, state in enumerate(states)}
        for state in states:  # Breadth-first search: the list grows during iteration.
            for transition in state.values():
                if id(transition.target) not in state_indices:
                    state_indices[id(transition.target)] = len(states)
                    states.append(transition.target)

        self.symbols = [*sorted({symbol for state in states for symbol in state} - {ANY_COORDINATE}), ANY_COORDINATE]
        self._columns = {symbol: column for column, symbol in enumerate(self.symbols)}
        self.next_states = np.full((len(states), len(self.symbols)), REJECT_STATE)
        self._actions = np.full_like(self.next_states, _NO_ACTION)
        for index, state in enumerate(states):
            for symbol, transition in state.items():
                self.next_states[index, self._columns[symbol]] = state_indices[id(transition.target)]
                self._actions[index, self._columns[symbol]] = transition.action

        distances = np.where(np.arange(len(states)) == ACCEPT_STATE, 0.0, np.inf)
        for _ in states:  # Bellman-Ford.
            distances = np.minimum(distances, 1 + distances[self.next_states].min(axis=1))
        self.min_tokens_to_accept = distances

    def parse_completion(self, tokens: Sequence[int], probabilities: Sequence[float]) -> Iterator[Polyline]:
        """Yield the lines of a completion, given the probability of each token.

        A line's score is the joint probability of its tokens, normalized as a geometric mean over its points.
        """
        state = START_STATE
        category_id = 0
        current_axis = _READ_Y
        log_probability_sum = 0.0
        value_tokens: list[list[int]] = []
        for token, log_probability in zip(tokens, np.log(np.maximum(probabilities, 1e-9)).tolist(), strict=True):
            column = self._columns[ANY_COORDINATE if token >= self.vocabulary.first_coordinate_token else token]
            action = self._actions[state, column]
            state = self.next_states[state, column]
            log_probability_sum += log_probability
            if action in (_READ_X, _READ_Y):
                if action != current_axis:
                    value_tokens.append([])
                value_tokens[-1].append(token)
                current_axis = action
            elif action >= _START_LINE:
                category_id = int(action - _START_LINE)
            elif action == _END_LINE:
                points_m = np.array([self.vocabulary.decode_value_m(value) for value in value_tokens]).reshape(-1, 2)
                yield Polyline(category_id, points_m, float(np.exp(log_probability_sum / len(points_m))))
                value_tokens = []
                log_probability_sum = 0.0

    def _build_start_state(self, accept_state: _State) -> _State:
        special_tokens = self.vocabulary.special_tokens
        between_lines: _State = {}
        before_first_point: _State = {}
        before_second_point: _State = {}
        between_points: _State = {}
        self._add_point_transitions(before_first_point, before_second_point)
        self._add_point_transitions(before_second_point, between_points)
        self._add_point_transitions(between_points, between_points)
        _add_token_transitions(between_points, special_tokens["close"], _END_LINE, between_lines)
        _add_token_transitions(between_lines, special_tokens["end"], _NO_ACTION, accept_state)
        for category_id, name in enumerate(KNOWN_CATEGORIES):
            _add_token_transitions(between_lines, special_tokens[name], _START_LINE + category_id, before_first_point)
        return between_lines

    def _add_point_transitions(self, source: _State, target: _State) -> None:
        """Add a path that reads one point, with the punctuation that the layout has."""
        special_tokens = self.vocabulary.special_tokens
        before_x = source
        if special_tokens["before_x"]:
            before_x = {}
            _add_token_transitions(source, special_tokens["before_x"], _NO_ACTION, before_x)
        before_y: _State = {}
        self._add_value_transitions(before_y, _READ_Y, _prepend_tokens(special_tokens["after_y"], target))
        self._add_value_transitions(before_x, _READ_X, _prepend_tokens(special_tokens["before_y"], before_y))

    def _add_value_transitions(self, source: _State, action: int, target: _State) -> None:
        """Add a path that reads one coordinate token, or a signed integer of no more digits than the range has."""
        vocabulary = self.vocabulary
        if not vocabulary.settings.digits:
            source[ANY_COORDINATE] = _Transition(action, target)
            return
        digit_tokens = [vocabulary.special_tokens[digit][0] for digit in DIGITS]
        after_digit = target
        for _ in range(len(str(vocabulary.settings.max_quantized_value)) - 1):
            after_digit = target | dict.fromkeys(digit_tokens, _Transition(action, after_digit))
        after_sign = dict.fromkeys(digit_tokens, _Transition(action, after_digit))
        source |= after_sign | {vocabulary.special_tokens["-"][0]: _Transition(action, after_sign)}


def _add_token_transitions(source: _State, tokens: Tokens, action: int, target: _State) -> None:
    """Add a path that reads ``tokens``. Paths with a common prefix share states, as in a trie."""
    state = source
    for token in tokens[:-1]:
        state = state.setdefault(token, _Transition(_NO_ACTION, {})).target
    state[tokens[-1]] = _Transition(action, target)


def _prepend_tokens(tokens: Tokens, target: _State) -> _State:
    """Return a state that reaches ``target`` by reading ``tokens``, which may be empty."""
    if not tokens:
        return target
    source: _State = {}
    _add_token_transitions(source, tokens, _NO_ACTION, target)
    return source
