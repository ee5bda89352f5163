"""Driving a scheduler by hand, and watching its steps."""

from dunnock.engine import Feed, Job, pages_for


def feeding(ids, cuts, wanted, results):
    """A job that feeds `ids` in pieces, forking between them, and collects logits by position."""

    def method(lease):
        sequence = lease.start()
        for stop in sorted({*cuts, len(ids)}):
            count = min(wanted, stop - len(sequence.tokens))
            feed = Feed(sequence, ids[len(sequence.tokens) : stop], count)
            yield [feed]
            results.update(enumerate(feed.output("logits"), stop - count))
            parent, sequence = sequence, lease.fork(sequence)
            yield [Feed(parent, [7], 0)]  # the parent goes its own way
            lease.release(parent)

    return Job(method, 2 * pages_for(len(ids) + 1), 2)


def finish(scheduler, jobs):
    for job in jobs:
        scheduler.submit(job)
    scheduler.drive(lambda: all(job.done for job in jobs))
    assert [job.error for job in jobs] == [None] * len(jobs)


def recorded_steps(model, before_step=lambda number: None):
    """A list that gets, for each step, the (start, length) of each span."""
    scheduler, steps = model._speaker.scheduler, []
    run = scheduler._run

    def recording(program, cache, spans):
        steps.append([(start, len(tokens)) for tokens, start, *_ in spans])
        outputs = run(program, cache, spans)
        before_step(len(steps))
        return outputs

    scheduler._run = recording
    return steps
