mod ranges;
mod state;
