"""Steps, phases and values are stamped here, and the time budget picks their detail."""
