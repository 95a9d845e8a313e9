//! The metadata state machine, through its commands.

mod delivery;
