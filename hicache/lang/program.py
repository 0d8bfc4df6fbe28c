"""A decorated function, and the three ways to run it."""

import functools
import inspect
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, Generic, ParamSpec

from hicache import ClosedError, InputError
from hicache.lang.backend import Backend
from hicache.lang.run import Piece, Run
from hicache.lang.state import State

Arguments = ParamSpec("Arguments")


class Program(Generic[Arguments]):
    def __init__(self, body: Callable[Concatenate[State, Arguments], Any]) -> None:
        if not callable(body):
            raise InputError(f"body is of type {type(body).__name__}; put @function above a def")
        if inspect.iscoroutinefunction(body) or inspect.isgeneratorfunction(body):
            raise InputError(f"{body.__name__} is async or a generator; a program is a plain function")
        functools.update_wrapper(self, body)
        self._body = body

    def __call__(self, state: State, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        """Go on from a state, as a part of another program."""
        return self._body(state, *args, **kwargs)

    def run(self, backend: Backend, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> State:
        """Returns once every branch has ended. The first error in any is raised, and ends the others."""
        return self._execute(self._new_run(_checked(backend), _ignore), args, kwargs)

    def run_batch(
        self, backend: Backend, batch: Iterable[Mapping[str, Any]], *, parallel: int = 64
    ) -> list[State]:
        """Run once for each set of arguments, `parallel` at a time. The first error ends all runs."""
        if type(parallel) is not int or parallel < 1:
            raise InputError(f"parallel is {parallel!r}; it must be a whole number, 1 or more")
        if not isinstance(batch, Iterable):
            raise InputError(
                f'batch is of type {type(batch).__name__}; call run_batch(backend, [{{"question": "Why?"}}])'
            )
        runs = [(self._new_run(_checked(backend), _ignore), arguments) for arguments in batch]
        with (
            self._around_batch(backend) if len(runs) > 1 else nullcontext(),
            ThreadPoolExecutor(parallel, "hicache-program") as threads,
        ):
            try:
                futures = {threads.submit(self._execute, run, (), kw): i for i, (run, kw) in enumerate(runs)}
                for future in as_completed(futures):
                    if error := future.exception():
                        error.add_note(f"in batch[{futures[future]}]")
                        raise error
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for run, _ in runs:
                    run.abort(ClosedError("the batch has ended"))
                raise
        return [future.result() for future in futures]

    def stream(
        self, backend: Backend, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Generator[Piece, None, State]:
        """Yield text as any branch generates it, and return the state. Closing this ends the run."""
        news: queue.SimpleQueue[Piece | State | BaseException] = queue.SimpleQueue()
        run = self._new_run(_checked(backend), news.put)

        def execute() -> None:
            try:
                news.put(self._execute(run, args, kwargs))
            except BaseException as error:
                news.put(error)

        threading.Thread(target=execute, name="hicache-program", daemon=True).start()
        try:
            while isinstance(item := news.get(), Piece):
                yield item
        except BaseException:
            run.abort(ClosedError("the stream was closed"))
            raise
        if isinstance(item, BaseException):
            raise item
        return item

    def _new_run(self, backend: Backend, listener: Callable[[Piece], None]) -> Run:
        return Run(backend, listener)

    def _around_batch(self, backend: Backend) -> AbstractContextManager[None]:
        return nullcontext()

    def _execute(self, run: Run, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> State:
        state = State(run)
        try:
            state.result = self._body(state, *args, **kwargs)
            run.finish()
        except BaseException as error:
            run.abort(error)
            raise
        return state


def function(body: Callable[Concatenate[State, Arguments], Any]) -> Program[Arguments]:
    """Make a program of a function whose first parameter is a `State`."""
    return Program(body)


def _ignore(piece: Piece) -> None:
    """Only a stream listens."""


def _checked(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise InputError(f"backend is of type {type(backend).__name__}; give a Local or a Remote first")
    return backend
