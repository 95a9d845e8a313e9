mod checks;
mod compatibility;
