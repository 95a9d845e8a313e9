//! `LIKE` patterns, matched without backtracking.
//!
//! `%` cuts a pattern into runs of fixed length. The first and last are anchored; for each one between them the
//! leftmost match is always the best choice. So the text is read once, from left to right.

use std::collections::BTreeMap;

use memchr::memmem::Finder;

/// One character of a run. `None` is `_`.
type Slot = Option<char>;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    source: Box<str>,
    head: Anchored,
    middle: Vec<Floating>,
    /// `None` if the pattern has no `%`.
    tail: Option<Anchored>,
}

impl Pattern {
    pub(crate) fn compile(pattern: &str) -> Self {
        let mut runs = Vec::new();
        let mut run = Vec::new();
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '%' => runs.push(std::mem::take(&mut run)),
                '_' => run.push(None),
                '\\' => run.push(characters.next_if(|next| matches!(next, '%' | '_')).or(Some('\\'))),
                _ => run.push(Some(character)),
            }
        }
        match runs.split_first() {
            None => Self { source: pattern.into(), head: Anchored::new(&run), middle: Vec::new(), tail: None },
            Some((head, middle)) => Self {
                source: pattern.into(),
                head: Anchored::new(head),
                middle: middle.iter().filter(|run| !run.is_empty()).map(|run| Floating::new(run)).collect(),
                tail: Some(Anchored::new(&run)),
            },
        }
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        let Some(rest) = self.head.strip_prefix(text) else { return false };
        let Some(tail) = &self.tail else { return rest.is_empty() };
        tail.strip_suffix(rest).and_then(|rest| self.middle.iter().try_fold(rest, |rest, run| run.skip(rest))).is_some()
    }
}

fn literal(run: &[Slot]) -> Option<String> {
    run.iter().copied().collect()
}

#[derive(Clone, Debug)]
enum Anchored {
    Literal(String),
    Slots(Vec<Slot>),
}

impl Anchored {
    fn new(run: &[Slot]) -> Self {
        literal(run).map_or_else(|| Self::Slots(run.to_vec()), Self::Literal)
    }

    fn strip_prefix<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self {
            Self::Literal(literal) => text.strip_prefix(literal.as_str()),
            Self::Slots(slots) => {
                let mut characters = text.chars();
                slots.iter().all(|slot| fits(*slot, characters.next())).then_some(characters.as_str())
            }
        }
    }

    fn strip_suffix<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self {
            Self::Literal(literal) => text.strip_suffix(literal.as_str()),
            Self::Slots(slots) => {
                let mut characters = text.chars();
                slots.iter().rev().all(|slot| fits(*slot, characters.next_back())).then_some(characters.as_str())
            }
        }
    }
}

fn fits(slot: Slot, character: Option<char>) -> bool {
    character.is_some() && (slot.is_none() || slot == character)
}

#[derive(Clone, Debug)]
enum Floating {
    Literal(Box<Finder<'static>>),
    Slots(ShiftAnd),
}

impl Floating {
    fn new(run: &[Slot]) -> Self {
        match literal(run) {
            Some(literal) => Self::Literal(Box::new(Finder::new(&literal).into_owned())),
            None => Self::Slots(ShiftAnd::new(run)),
        }
    }

    /// The text after this run's leftmost match.
    fn skip<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self {
            Self::Literal(finder) => finder.find(text.as_bytes()).map(|start| &text[start + finder.needle().len()..]),
            Self::Slots(search) => search.skip(text),
        }
    }
}

/// The shift-and search: bit `i` of the state says that the first `i + 1` slots match up to here. It follows every
/// possible start at once, 64 to a word.
#[derive(Clone, Debug)]
struct ShiftAnd {
    /// For each word, the slots that are `_`.
    wildcards: Vec<u64>,
    /// For each character, the words that have it and its slots there. Sparse, to keep the size linear in the run's.
    places: BTreeMap<char, Vec<(usize, u64)>>,
    last_slot: u64,
}

impl ShiftAnd {
    /// `run` is not empty.
    fn new(run: &[Slot]) -> Self {
        let mut wildcards = vec![0; run.len().div_ceil(64)];
        let mut places = BTreeMap::<char, Vec<(usize, u64)>>::new();
        for (index, slot) in run.iter().enumerate() {
            let (word, bit) = (index / 64, 1 << (index % 64));
            let Some(character) = slot else {
                wildcards[word] |= bit;
                continue;
            };
            let words = places.entry(*character).or_default();
            match words.last_mut() {
                Some((last, bits)) if *last == word => *bits |= bit,
                _ => words.push((word, bit)),
            }
        }
        Self { wildcards, places, last_slot: 1 << ((run.len() - 1) % 64) }
    }

    fn skip<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self.wildcards.len() {
            1 => self.search(text, &mut [0]),
            words => self.search(text, &mut vec![0; words]),
        }
    }

    fn search<'a>(&self, text: &'a str, state: &mut [u64]) -> Option<&'a str> {
        let mut characters = text.chars();
        while state[state.len() - 1] & self.last_slot == 0 {
            let mut places = self.places.get(&characters.next()?).map_or(&[][..], Vec::as_slice);
            let mut carry = 1;
            for (index, word) in state.iter_mut().enumerate() {
                let mut allowed = self.wildcards[index];
                if let [(place, bits), later @ ..] = places
                    && *place == index
                {
                    allowed |= bits;
                    places = later;
                }
                (*word, carry) = ((*word << 1 | carry) & allowed, *word >> 63);
            }
        }
        Some(characters.as_str())
    }
}
