//! The task store: what counts, through redeliveries, crashes and changes of leader.

mod crashes;
mod lifecycle;
mod rig;
