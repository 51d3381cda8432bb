"""The run folder: its format, writer and reader. Nothing is imported here, so a writer loads no reader.

Where files lie
    layout                    every file's name, and the format's version
    folder, disk, s3          one interface to a folder, on disk or on S3
    attempts                  which attempts a folder holds, and claiming one
    launch, launchers         which launch, rank and worker this process is

What they hold. Each of these encodes and decodes, and refuses what is past `limits`.
    events, event_parser      smdebug's event files, on `tfrecord`, `protobuf` and `checksum`
    index                     smdebug's index files
    frames                    the framing of our `.bin` files, which hold the next three
    table                     every step's times and scalars
    summaries                 tensors' statistics and histograms, with `counts`
    notes                     small facts; `incidents` and `fingerprints` interpret some
    components                components' totals

Writing starts at `writer.RunWriter`.
    share                     one writer for a process's recorder and its exporters
    step_files, destination   a step's two files; where the bytes go
    pruning, folding          keeping the folder within its size
    spool, uploader           the way to S3, with `fork_gate`; `leftovers` sends what was left behind

Reading starts at `run.open_run`.
    run, tensor, files        what users hold, with `scalars` and `dataframes`; `errors` is what they catch
    locating                  from a user's path to an attempt
    stored_attempt            all that lies behind a Run. `cli` and `diagnosis` use it, as `Run._stored`
    catalog                   what the index files say
    streams, window           following the append-only files
    stored_steps              the step tables
    stored_summaries          where each summary lies; `summary_frames` reads many, and `wholes` joins shards
    watch                     when to look at a live run again, and what was damaged
"""
