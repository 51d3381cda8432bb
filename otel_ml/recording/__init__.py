"""From what a program does to finished steps, and from those to telemetry and the run folder.

Data passes through three objects, one of each in a run:

    run.Run            what the program and the adapters report to; it knows the steps that are open
    recorder.Recorder  takes finished steps from any thread, and gathers them into batches
    pipeline.Pipeline  turns a batch into the step table, spans, points and files

The modules, in that order:

    starting    options (the arguments of `init`), active (the run that there is), sandbox (under test)
    marking     api (`step`, `phase`), iterating (`steps`), numbering (`set_step`), saving (values),
                decorating, components/, and for a framework that runs its own loop, streaks
    finding     loop decides which passes make a step, by verdicts; places holds those that it has yet to
                decide, and loops has one loop for each thread; deferral and rounds are its fast path
    tensors     lane says when they are due, catalog which collections want them, and reading takes what
                those want; containers finds the arrays in a nest
    finishing   settling joins a step's values; waits takes out the time spent on other ranks
    a batch     picking chooses its detail within the budget; measuring makes its points, folder files
                it, and diagnosing runs the rules, for which halting stops the job; report sums the run up
    beside it   vitals (the heartbeat), profiling (frameworks' profilers), nesting (the application's spans)
    bad ends    watchdog, stalls and memory notice; termination and signals hear of SIGTERM; position and
                stacks say where; flight saves the record, with last_steps and undecided
"""
