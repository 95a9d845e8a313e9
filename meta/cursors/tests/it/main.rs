mod groups;
mod marks;
mod ranges;
mod state;
