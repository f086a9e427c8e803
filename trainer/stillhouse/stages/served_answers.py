"""Answers by a teacher behind a server. They count by the model's name and the request, and never by the address."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.corpus.readers.records import BAD_RECORDS, SHOWN_BAD_RECORDS
from stillhouse.errors import BadRecord, Failure, NoAnswers, UserError
from stillhouse.files import disks, storage
from stillhouse.stages.questions import Prompts
from stillhouse.targets.answers import journal
from stillhouse.targets.answers.chats import Reply
from stillhouse.targets.answers.server import Completion, Request, Server

REFUSED = "answers were left out, as the server refused their prompts"
Tries = dict[str, tuple[int, int]]  # each one's row and seed, by its request's fingerprint


class ServedAnswers:
    def __init__(self, prompts: Prompts) -> None:
        self.prompts, self.settings, self.teacher = prompts, prompts.settings, prompts.recipe.teacher
        self.fingerprint = storage.fingerprint(self._request({"messages": []}, self.settings.seed))

    def is_at_hand(self) -> bool:
        return True

    def replies(self, _: torch.device) -> dict[int, list[Reply]]:
        """Each try at each prompt that needs an answer, by its row."""
        tries, model = self._tries(), f"replies-{storage.fingerprint(self.teacher.name)}"
        folder = Path(self.prompts.recipe.cache_dir) / f"{model}-{storage.fingerprint(sorted(tries))}"
        with disks.lock(folder), journal.appending(folder) as add:  # one rank asks, and the others then find all
            found = journal.read(folder, tries)
            for other in sorted(set(folder.parent.glob(f"{model}-*")) - {folder}):
                for key, completion in journal.read(other, tries.keys() - found.keys()).items():
                    add(key, completion)
                    found[key] = completion
            missing = {key: tries[key] for key in tries if key not in found}
            console.say(f"Answering: {console.counted(len(found), 'answer')} reused, {len(missing):,} new")
            found |= self._ask_all(missing, add) if missing else {}
        if len(found) < len(tries) / 2:
            raise Failure("the server refused most prompts, so the fault is not in their records; see the warnings")

        replies: dict[int, list[Reply]] = {}
        for key, (row, _seed) in tries.items():
            replies.setdefault(row, []).append(found[key].reply() if key in found else Reply.left_out(REFUSED))
        return replies

    def _tries(self) -> Tries:
        tries: Tries = {}
        copies: Counter[str] = Counter()
        for row in (row for row in self.prompts.rows if not self.prompts[row].has_answer):
            chat = self.prompts[row].chat
            prompt = storage.fingerprint(chat)
            for number in range(self.settings.n):
                seed = int(storage.fingerprint([self.settings.seed, prompt, copies[prompt], number]), 16) % 2**31
                tries[storage.fingerprint(self._request(chat, seed))] = row, seed
            copies[prompt] += 1
        return tries

    def _request(self, chat: Request, seed: int) -> Request:
        """OpenAI refuses the optional fields, which llama.cpp and vLLM read, so those are sent only if they are set."""
        settings = self.settings
        messages = [{name: part for name, part in turn.items() if name != "weight"} for turn in chat["messages"]]
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "seed": seed}
        optional = {"top_k": settings.top_k, "chat_template_kwargs": settings.template_args, "tools": chat.get("tools")}
        optional["reasoning_effort"] = settings.template_args.get("reasoning_effort")  # Ollama reads it only here
        request = {"model": self.teacher.name, "messages": messages, "max_tokens": settings.max_tokens} | sampling
        return request | {name: value for name, value in optional.items() if value}

    def _ask_all(self, tries: Tries, add: Callable[[str, Completion], None]) -> journal.Completions:
        """After a failure nothing more is asked, and the answers that are on their way are still stored."""
        if not self.teacher.url:
            raise NoAnswers(
                f"{len(tries):,} answers are not in cache_dir, and a stored run's own address is never used; "
                "add teacher.url=URL, and teacher.key_env=NAME if it needs a key"
            )
        server, skips = Server(self.teacher.url, self.teacher.key_env), self.prompts.recipe.data.bad_records == "skip"
        found: journal.Completions = {}
        failures: list[Failure] = []
        skipped: list[str] = []

        def ask(key: str) -> None:
            row, seed = tries[key]
            try:
                if not failures:
                    found[key] = server.ask(self._request(self.prompts[row].chat, seed))
                    add(key, found[key])
            except BadRecord as error:
                message = f"{self.prompts[row].place}: {error}"
                if skips:
                    skipped.append(message)
                else:
                    failures.append(UserError(f"{message}\n{BAD_RECORDS}"))
            except Failure as failure:
                failures.append(failure)

        # Unlike an executor's, this pool's threads do not hold up a Ctrl-C.
        pool = ThreadPool(min(self.settings.batch_size, len(tries)))
        with closing(server), pool, console.progress("answers", len(tries)) as show:
            for _ in pool.imap_unordered(ask, tries):
                show(len(found))
        for message in skipped[:SHOWN_BAD_RECORDS]:
            console.warn(f"skipping {message}")
        if failures:
            kept = f"\nThe {len(found):,} answers so far are stored, and the same command goes on" if found else ""
            raise type(failures[0])(f"{failures[0]}{kept}")
        return found
