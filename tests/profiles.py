"""Read a profile of TensorFlow's or JAX's."""

from pathlib import Path


def step_markers(path):
    """The name and the number of each, in order."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    found = []
    for plane in xplane_pb2.XSpace.FromString(Path(path).read_bytes()).planes:
        for line in plane.lines:
            for event in line.events:
                for stat in event.stats:
                    if plane.stat_metadata[stat.metadata_id].name == "step_num":
                        at, name = (
                            line.timestamp_ns * 1000 + event.offset_ps,
                            plane.event_metadata[event.metadata_id].name,
                        )
                        found.append((at, name, getattr(stat, stat.WhichOneof("value"))))
    return [(name, int(number)) for _, name, number in sorted(found)]
