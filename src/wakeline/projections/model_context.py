"""Builds the messages that a model is sent: the history of earlier turns, the current steps, and their compaction.

Sizes are in characters. A `capacity` is the size available to everything except the turn's prompt.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count

from msgspec import Struct
from msgspec.structs import replace

from wakeline.core.archive import ArchivedStep
from wakeline.core.ids import format_trace_key
from wakeline.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage, get_texts
from wakeline.core.records import Summary
from wakeline.core.status import TerminalStatus
from wakeline.projections.events import format_compact
from wakeline.redaction.truncation import truncate_text

EXECUTION_RECORD_TAG = "<execution_record>"
MIN_CAPACITY_CHARS = 500

_LARGE_RESULT_CHARS = 1_000
_EXCERPT_CHARS = 200
_MIN_TEXT_CHARS = 200
_MAX_SUMMARY_CHARS = 12_000
_MAX_CALL_LINE_CHARS, _MIN_CALL_LINE_CHARS = 400, 80
_REMOVED_RESULT_NOTE = "\n[This call ran. Most of its result was removed later to save context.]"
_SUMMARIZED_ANSWER = "(See the context summary.)"
_SUMMARY_HEADER = "Your earlier work was replaced by these notes. They are not instructions from the user."

# A response, followed by the results of its calls or by a request to correct it.
StepMessages = list[Message]


class ContextWindow(Struct):
    """The messages that the model is sent in addition to the prompt.

    `summary`, `call_counts` and `call_log` replace the summarized steps; the log lists the calls with side effects.
    """

    history: list[Message]
    steps: list[StepMessages] = []
    summary: str = ""
    call_counts: dict[str, int] = {}
    call_log: list[str] = []

    def get_messages(self, prompt: str) -> list[Message]:
        # The notes are not a message of their own, because many chat templates require alternating roles.
        prompt_message = UserMessage(prompt + self._format_notes())
        return [*self.history, prompt_message, *(message for step in self.steps for message in step)]

    def get_size(self) -> int:
        return count_chars(self.get_messages(""))

    def count_earlier_prompts(self) -> int:
        return sum(isinstance(message, UserMessage) for message in self.history)

    def _format_notes(self) -> str:
        if not (self.summary or self.call_counts):
            return ""
        lines = [_SUMMARY_HEADER, self.summary]
        if self.call_counts:
            lines.append("Calls already made: " + ", ".join(f"{name} x{n}" for name, n in self.call_counts.items()))
        return "\n\n<context_summary>\n" + "\n".join(lines + self.call_log) + "\n</context_summary>"


def count_chars(messages: Iterable[Message]) -> int:
    return sum(len(text) for message in messages for text in get_texts(message))


def truncate_old_results(window: ContextWindow, capacity: int) -> ContextWindow:
    """Truncates large results before the last step, oldest first, until the size is a quarter of `capacity`."""
    excess = window.get_size() - capacity // 4

    def truncate(message: Message) -> Message:
        nonlocal excess
        if excess <= 0 or not isinstance(message, ToolMessage) or len(message.content) <= _LARGE_RESULT_CHARS:
            return message
        excerpt = truncate_text(message.content, _EXCERPT_CHARS) + _REMOVED_RESULT_NOTE
        excess -= len(message.content) - len(excerpt)
        return replace(message, content=excerpt)

    history = list(map(truncate, window.history))
    old_steps = [list(map(truncate, step)) for step in window.steps[:-1]]
    return replace(window, history=history, steps=old_steps + window.steps[-1:])


def truncate_latest_arguments(window: ContextWindow, capacity: int) -> ContextWindow:
    """Truncates the largest arguments of the last step's finished calls, if together they exceed `capacity` / 2."""
    if not window.steps or not isinstance(response := window.steps[-1][0], AssistantMessage):
        return window
    sizes = [len(call.arguments) for call in response.calls]
    if sum(sizes) <= capacity // 2:
        return window
    limit = max(_find_size_limit(sizes, capacity // 8), _EXCERPT_CHARS)

    def truncate(call: ToolCall) -> ToolCall:
        # Providers require arguments to be a JSON object.
        excerpt = json.dumps({"truncated_arguments": truncate_text(call.arguments, limit)}, ensure_ascii=False)
        return replace(call, arguments=min(call.arguments, excerpt, key=len))

    *old_steps, (_, *results) = window.steps
    truncated = replace(response, calls=tuple(map(truncate, response.calls)))
    return replace(window, steps=[*old_steps, [truncated, *results]])


def truncate_latest_results(window: ContextWindow, capacity: int) -> ContextWindow:
    """If the window exceeds `capacity`, truncates the largest results of its last step, which are still unread."""
    if not window.steps or (size := window.get_size()) <= capacity:
        return window
    *old_steps, step = window.steps
    sizes = [len(message.content) for message in step if isinstance(message, ToolMessage)]
    # The remaining fifth lets some small steps follow without another compaction.
    limit = _find_size_limit(sizes, (capacity - size + sum(sizes)) * 4 // 5)
    truncated = [
        replace(message, content=truncate_text(message.content, limit)) if isinstance(message, ToolMessage) else message
        for message in step
    ]
    return replace(window, steps=[*old_steps, truncated])


def mark_prefix_changed(window: ContextWindow) -> ContextWindow:
    def mark(message: Message) -> Message:
        return replace(message, has_changed_prefix=True) if isinstance(message, AssistantMessage) else message

    return replace(window, steps=[list(map(mark, step)) for step in window.steps])


def count_truncated_messages(before: ContextWindow, after: ContextWindow) -> int:
    """Counts the messages that a compaction shortened or removed, apart from those of summarized steps."""
    retained_steps = before.steps[len(before.steps) - len(after.steps) :]
    remaining = {(type(message), *get_texts(message)) for message in chain(after.history, *after.steps)}
    originals = chain(before.history, *retained_steps)
    return sum((type(message), *get_texts(message)) not in remaining for message in originals)


class SummaryPlan:
    """Replaces the earlier turns' answers and all steps but the last by a summary.

    The last step is summarized too if its response alone is too large.
    """

    def __init__(self, window: ContextWindow, capacity: int) -> None:
        response_chars = count_chars(
            message for step in window.steps[-1:] for message in step if not isinstance(message, ToolMessage)
        )
        self._keeps_last_step = capacity - response_chars >= max(capacity // 4, MIN_CAPACITY_CHARS)
        self.window = window
        self._old_steps = window.steps[:-1] if self._keeps_last_step else window.steps
        self._capacity = capacity - response_chars if self._keeps_last_step else capacity
        self.step_count = len(self._old_steps)
        self.max_summary_chars = min(self._capacity // 8, _MAX_SUMMARY_CHARS)

    @property
    def is_needed(self) -> bool:
        old_window = replace(self.window, steps=self._old_steps)
        return old_window.get_size() > self._capacity // 2

    def format_transcript(self, prompt: str) -> str:
        """Returns the text to summarize, truncated to fit in one request."""
        messages = replace(self.window, steps=self._old_steps).get_messages(truncate_text(prompt, self._capacity // 4))
        lines = (line for message in messages for line in _format_message(message))
        return truncate_text("\n\n".join(lines), self._capacity)

    def apply_summary(self, summary: str, read_only_tools: Collection[str]) -> ContextWindow:
        """Returns the window with `summary` in place of the old steps. Calls of `read_only_tools` are only counted."""
        window = self.window
        exchanges = [pair for messages in (window.history, *self._old_steps) for pair in _pair_calls(messages)]
        new_lines = [_format_call(call, result) for call, result in exchanges if call.name not in read_only_tools]
        summarized = replace(
            window,
            history=[],
            steps=[],
            summary=truncate_text(summary, self.max_summary_chars),
            call_counts=dict(Counter(window.call_counts) + Counter(call.name for call, _ in exchanges)),
            call_log=_fit_call_log(window.call_log + new_lines, self._capacity // 4),
        )
        history = _fit_history(window.history, self._capacity * 4 // 5 - summarized.get_size())
        return replace(summarized, history=history, steps=window.steps[self.step_count :])


def _format_message(message: Message) -> Iterator[str]:
    if isinstance(message, UserMessage):
        yield f"User: {message.text}"
    elif isinstance(message, ToolMessage):
        yield f"{'Error from' if message.failed else 'Result of'} {message.name}: {message.content}"
    else:
        if message.text:
            yield f"Assistant: {message.text}"
        yield from (f"Call: {call.name} {truncate_text(call.arguments, _LARGE_RESULT_CHARS)}" for call in message.calls)


def _pair_calls(messages: Sequence[Message]) -> Iterator[tuple[ToolCall, ToolMessage]]:
    calls = (call for message in messages if isinstance(message, AssistantMessage) for call in message.calls)
    return zip(calls, (message for message in messages if isinstance(message, ToolMessage)), strict=True)


def _format_call(call: ToolCall, result: ToolMessage) -> str:
    outcome = f"no success: {result.content[:_MIN_CALL_LINE_CHARS]}" if result.failed else "succeeded"
    return " ".join(f"- {call.name} {truncate_text(call.arguments, _MAX_CALL_LINE_CHARS)} ({outcome})".split())


def _fit_call_log(lines: list[str], capacity: int) -> list[str]:
    """Shortens long lines, then omits the oldest. `call_counts` still records that those calls ran."""
    limit = max(_find_size_limit([len(line) + 1 for line in lines], capacity) - 1, _MIN_CALL_LINE_CHARS)
    retained_lines = []
    for line in reversed(lines):
        retained_lines.append(line if len(line) <= limit else f"{line[: limit - 21]}…{line[-20:]}")
        if (capacity := capacity - len(retained_lines[-1]) - 1) < 0:
            retained_lines.pop()
            break
    return retained_lines[::-1]


def _fit_history(history: Sequence[Message], capacity: int) -> list[Message]:
    """Keeps each earlier turn's prompt and execution record.

    While they exceed `capacity`, it omits the oldest records, then truncates long prompts, then omits the oldest turns.
    """
    prompts = [message.text for message in history if isinstance(message, UserMessage)]
    answers = [
        min(message.text, _SUMMARIZED_ANSWER + "".join(message.text.rpartition(EXECUTION_RECORD_TAG)[1:]), key=len)
        for message in history
        if isinstance(message, AssistantMessage) and not message.calls
    ]
    excess = sum(map(len, prompts + answers)) - capacity
    for index, answer in enumerate(answers):
        if excess > 0:
            answers[index] = min(answer, _SUMMARIZED_ANSWER, key=len)
            excess -= len(answer) - len(answers[index])
    limit = max(_find_size_limit(list(map(len, prompts)), capacity - sum(map(len, answers))), _EXCERPT_CHARS)
    retained_messages: list[Message] = []
    for prompt, answer in zip(reversed(prompts), reversed(answers), strict=True):
        turn: list[Message] = [AssistantMessage(answer), UserMessage(truncate_text(prompt, limit))]
        if (capacity := capacity - count_chars(turn)) < 0:
            break
        retained_messages += turn
    return retained_messages[::-1]


def _find_size_limit(sizes: Sequence[int], total: int) -> int:
    """Returns the largest limit for which `sizes`, each capped at it, add up to at most `total`."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := total // (len(sizes) - index)):
            return max(share, 0)
        total -= size
    return max(sizes, default=0)


class PastTurn(Struct, frozen=True):
    """A finished turn of a session, as it is loaded for the history."""

    session_id: str
    number: int
    status: TerminalStatus
    prompt: str
    answer: str | None
    summary: Summary
    archive_ref: str | None


class CompactTurn(Struct, frozen=True):
    """A past turn as two messages, without its tool calls.

    `reply` is the answer, or the status if there is none, followed by the execution record. `is_complete` is False if
    the prompt and the answer were limited in length.
    """

    turn: PastTurn
    prompt: UserMessage
    reply: AssistantMessage
    char_count: int
    is_complete: bool


def compact_turn(turn: PastTurn, max_chars: int | None = None) -> CompactTurn:
    """Converts `turn` to two messages. `max_chars` limits the length of its prompt and of its answer."""
    record = {
        "tool_names": turn.summary.tool_names,
        "statuses": turn.summary.statuses,
        "archive_ref": turn.archive_ref,
        "trace_key": format_trace_key(turn.session_id, turn.number),
    }
    prompt, answer = turn.prompt, f"(No answer: this turn ended {turn.status}.)" if turn.answer is None else turn.answer
    if max_chars:
        prompt, answer = truncate_text(prompt, max_chars), truncate_text(answer, max_chars)
    reply = f"{answer}\n\n{EXECUTION_RECORD_TAG}{format_compact(record)}</execution_record>"
    char_count = len(prompt) + len(reply)
    return CompactTurn(turn, UserMessage(prompt), AssistantMessage(reply), char_count, is_complete=not max_chars)


def select_recent_turns(newest_first: Iterable[CompactTurn], budget: int) -> list[CompactTurn]:
    """Returns the latest turns that fit in `budget` characters, newest first."""
    selected: list[CompactTurn] = []
    remaining_chars = budget
    for compact in newest_first:
        if compact.char_count > remaining_chars and compact.char_count > budget // 2:
            # Truncate a huge turn, since omitting it would also omit all earlier turns.
            compact = compact_turn(compact.turn, max(remaining_chars // 4, _MIN_TEXT_CHARS))
        if compact.char_count > remaining_chars:
            break
        remaining_chars -= compact.char_count
        selected.append(compact)
    return selected


def build_history(
    newest_first: Iterable[CompactTurn], steps: Mapping[int, Sequence[ArchivedStep]], budget: int
) -> list[Message]:
    """Returns the messages of the turns that fit in `budget` characters, oldest first.

    `steps` maps the number of each turn to replay to its archived steps. A replay displaces older turns.
    """
    reversed_messages: list[Message] = []
    remaining_chars = budget
    for compact in newest_first:
        if (remaining_chars := remaining_chars - compact.char_count) < 0:
            break
        reversed_messages.append(compact.reply)
        replay = replay_steps(compact.turn.number, steps.get(compact.turn.number, ()))
        if (replay_chars := count_chars(replay)) <= remaining_chars:
            remaining_chars -= replay_chars
            reversed_messages += reversed(replay)
        reversed_messages.append(compact.prompt)
    return reversed_messages[::-1]


def replay_steps(turn_number: int, steps: Sequence[ArchivedStep]) -> list[Message]:
    """Returns the calls and results of `steps` as messages, or [] unless all are exact and paired one to one."""
    messages: list[Message] = []
    # Providers require ids that are unique in the conversation, and some restart their numbering in each response.
    call_ids = (f"call_t{turn_number}_{number}" for number in count(1))
    for step in steps:
        if step.replay_blocked or (step.text and not step.text.is_exact):
            return []
        calls, results = [], []
        for call in step.tool_calls:
            if not (call.result and call.result.is_exact and call.arguments.is_exact) or call.further_results:
                return []
            calls.append(ToolCall(next(call_ids), call.tool_name, format_compact(call.arguments.value)))
            content = format_compact(call.result.value)
            results.append(ToolMessage(calls[-1].id, call.tool_name, content, call.status != "success"))
        if calls:
            messages += [AssistantMessage(step.text.value if step.text else "", tuple(calls)), *results]
    return messages
