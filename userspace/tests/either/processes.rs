//! Processes: their command lines, and picking them by name.
