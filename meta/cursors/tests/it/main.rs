mod marks;
mod ranges;
mod state;
