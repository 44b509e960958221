//! From a model's name to its window, its curve and its prices.

mod catalog;
mod name;
pub mod prices;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::event::LlmCall;
use crate::domain::report::WindowSource;
use crate::domain::units::Tokens;
use crate::scoring::settings::{Share, UnknownModel};
use catalog::{Catalog, Profile};
use prices::Prices;

/// Bounds the memory that a flood of made-up names can take.
const REMEMBERED_NAMES: usize = 4096;
/// A curve still holds for a window this much larger than the round figure it was drawn for.
const CURVE_SLACK: f64 = 1.1;

/// A source of windows outside the stream. Its answers are recorded in each session's state.
pub trait Hub: Send + Sync {
    /// Called while scoring, so a daemon's hub answers from what it already has.
    fn window(&self, repo: &str) -> Option<Tokens>;
}

/// A `[[model]]` in the configuration.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CustomModel {
    pub name: String,
    pub same_as: Option<String>,
    pub context_window: Option<Tokens>,
    pub onset: Option<Tokens>,
    pub danger_zone: Option<Tokens>,
    pub middle_loss: Option<Share>,
    pub base_accuracy: Option<Share>,
}

/// What a session's calls have said about its model.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ModelClues {
    pub name: Option<String>,
    stated_window: Option<Tokens>,
    hub_window: Option<Tokens>,
    /// The latest successful call that was larger than the window we believed in.
    disproof: Tokens,
    /// What they come to with no budget. Every event needs it.
    #[serde(skip)]
    resolved: OnceLock<Model>,
}

impl ModelClues {
    /// A copy that may be changed.
    fn unresolved(&self) -> Self {
        Self { resolved: OnceLock::new(), ..self.clone() }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Model {
    pub profile: Option<&'static str>,
    pub window: Tokens,
    pub source: WindowSource,
    /// Whether the model's output has a limit of its own, and so takes nothing from the window.
    #[expect(dead_code, reason = "no limit allows for reserved output yet")]
    pub input_limit: bool,
    pub curve: Curve,
}

#[derive(Debug, Clone, Copy)]
pub struct Curve {
    /// The window that the curve is drawn for.
    pub window: Tokens,
    pub onset: Tokens,
    pub danger_zone: Tokens,
    pub middle_loss: f64,
    pub base_accuracy: f64,
    /// Where degradation starts and is severe, for the patterns lens.
    pub pattern_thresholds: (Tokens, Tokens),
}

/// What a name alone tells us.
#[derive(Debug, Clone, Default)]
struct Known {
    custom: Option<usize>,
    listing: Option<catalog::Listing>,
    /// For a model that isn't listed, the one before it in its line.
    predecessor: Option<catalog::Listing>,
    prices: Option<Arc<Prices>>,
}

pub struct Models {
    catalog: Catalog,
    custom: Vec<CustomModel>,
    unknown: UnknownModel,
    known: Mutex<HashMap<String, Known>>,
    pub hub: Option<Arc<dyn Hub>>,
    pub window_flag: Option<Tokens>,
}

/// Whether two spellings name one model.
pub fn same(a: &str, b: &str) -> bool {
    a == b || name::key(a) == name::key(b)
}

impl Models {
    /// `newer` is the text of a catalog to use before the built-in one.
    pub fn new(custom: Vec<CustomModel>, unknown: UnknownModel, newer: Option<&str>) -> Result<Self, String> {
        let catalog = Catalog::with(newer).map_err(|why| format!("scoring.catalog is {why}"))?;
        custom.iter().try_for_each(|model| model.check(&catalog))?;
        Ok(Self { catalog, custom, unknown, known: Mutex::default(), hub: None, window_flag: None })
    }

    /// The list prices of a model, or of the one that it is `same_as`.
    #[expect(dead_code, reason = "no call is priced yet")]
    pub fn prices(&self, name: &str) -> Option<Arc<Prices>> {
        self.know(name).prices
    }

    /// The clues after `call`, if it changes them.
    pub fn update(&self, old: &ModelClues, call: &LlmCall) -> Option<ModelClues> {
        // A fallback model that never answered says nothing of the one that holds the context.
        if call.error.is_some() && !call.overflowed() && old.name.is_some() {
            return None;
        }
        let mut clues = Cow::Borrowed(old);
        if let Some(name) = call.model.as_ref().filter(|_| call.model != old.name) {
            let respelled = old.name.as_ref().is_some_and(|old| same(old, name));
            let kept = if respelled { old.unresolved() } else { ModelClues::default() };
            clues = Cow::Owned(ModelClues { name: Some(name.clone()), ..kept });
        }
        if call.context_window.is_some() && call.context_window != clues.stated_window {
            clues = Cow::Owned(ModelClues { stated_window: call.context_window, ..clues.unresolved() });
        }
        if let (Some(hub), Some(name), None) = (&self.hub, &clues.name, clues.hub_window)
            && self.resolve(&clues, None).source == WindowSource::Assumed
            && self.know(name).listing.is_none()
            && let Some(window) = hub.window(name)
        {
            clues = Cow::Owned(ModelClues { hub_window: Some(window), ..clues.unresolved() });
        }
        if call.gives_size() && call.usage.input_tokens > self.resolve(&clues, None).window {
            // A window that someone stated stands, and needs no record of every larger call.
            let disproved = ModelClues { disproof: call.usage.input_tokens, ..clues.unresolved() };
            if self.resolve(&disproved, None).source == WindowSource::Assumed {
                clues = Cow::Owned(disproved);
            }
        }
        if let Cow::Owned(changed) = clues { Some(changed) } else { None }
    }

    pub fn resolve(&self, clues: &ModelClues, budget: Option<Tokens>) -> Model {
        let model = *clues.resolved.get_or_init(|| self.work_out(clues, None));
        if budget.is_some_and(|budget| budget < model.window) { self.work_out(clues, budget) } else { model }
    }

    fn work_out(&self, clues: &ModelClues, budget: Option<Tokens>) -> Model {
        let known = clues.name.as_deref().map(|name| self.know(name)).unwrap_or_default();
        let custom = known.custom.map(|position| &self.custom[position]);
        let candidates = [
            (self.window_flag, WindowSource::Flag),
            (clues.stated_window, WindowSource::Event),
            (custom.and_then(|custom| custom.context_window), WindowSource::Config),
            (known.listing.map(|listing| Tokens(listing.window)), WindowSource::Catalog),
            (clues.hub_window, WindowSource::Hub),
            (known.predecessor.map(|listing| Tokens(listing.window)), WindowSource::Assumed),
        ];
        let first = candidates.into_iter().find_map(|(window, source)| Some((window?, source)));
        let (mut window, mut source) = first.unwrap_or((self.unknown.window, WindowSource::Assumed));
        if source >= WindowSource::Catalog && clues.disproof > window {
            (window, source) = (clues.disproof.times(2.0), WindowSource::Assumed);
        }
        if let Some(budget) = budget.filter(|budget| *budget < window) {
            (window, source) = (budget, WindowSource::Policy);
        }
        let profile = known.listing.and_then(|listing| listing.profile);
        Model {
            profile: profile.map(|profile| profile.name.as_str()),
            window,
            source,
            input_limit: known.listing.or(known.predecessor).is_some_and(|listing| listing.input_limit),
            curve: self.curve(window, source, profile, custom),
        }
    }

    fn curve(
        &self,
        window: Tokens,
        source: WindowSource,
        profile: Option<&Profile>,
        custom: Option<&CustomModel>,
    ) -> Curve {
        let unknown = &self.unknown;
        let generic = (window.times(*unknown.onset_share), window.times(*unknown.danger_share));
        let fitting = profile.filter(|p| window <= Tokens(p.window).times(CURVE_SLACK));
        let (drawn_for, onset, danger_zone) = match fitting {
            Some(p) => {
                // A smaller window doesn't make the model degrade sooner, but advice must come first.
                let shrunk = window.get() / p.window as f64;
                let fit = |mark, generic| Tokens(mark).min(Tokens(mark).times(shrunk).max(generic));
                (window.min(Tokens(p.window)), fit(p.onset, generic.0), fit(p.danger_zone, generic.1))
            }
            None if source == WindowSource::Assumed && window == unknown.window => {
                (window, unknown.onset, unknown.danger_zone)
            }
            None => (window, generic.0, generic.1),
        };
        let own = |mark: Option<Tokens>| mark.filter(|mark| *mark < window);
        let danger_zone = own(custom.and_then(|custom| custom.danger_zone)).unwrap_or(danger_zone);
        let onset = own(custom.and_then(|custom| custom.onset)).unwrap_or(onset).min(danger_zone);
        let thresholds = fitting.and_then(|p| p.pattern_thresholds).filter(|(_, severe)| *severe < window.0);
        let share = |own: Option<Share>, listed: Option<f64>, otherwise: Share| {
            own.map(|share| *share).or(listed).unwrap_or(*otherwise)
        };
        Curve {
            window: drawn_for,
            onset,
            danger_zone,
            middle_loss: share(
                custom.and_then(|c| c.middle_loss),
                profile.map(|p| p.middle_loss),
                unknown.middle_loss,
            ),
            base_accuracy: share(
                custom.and_then(|c| c.base_accuracy),
                profile.map(|p| p.base_accuracy),
                unknown.base_accuracy,
            ),
            pattern_thresholds: thresholds.map_or((onset, danger_zone), |(a, b)| (Tokens(a), Tokens(b))),
        }
    }

    fn know(&self, name: &str) -> Known {
        let mut remembered = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = remembered.get(name) {
            return known.clone();
        }
        let exact = self.custom.iter().position(|custom| custom.name.eq_ignore_ascii_case(name));
        let custom = exact.or_else(|| self.custom.iter().position(|custom| same(&custom.name, name)));
        let alias = custom.and_then(|position| self.custom[position].same_as.as_deref());
        let listed_as = alias.unwrap_or(name);
        let listing = self.catalog.find(listed_as);
        let predecessor = if listing.is_none() { self.catalog.predecessor(listed_as) } else { None };
        let known = Known { custom, listing, predecessor, prices: self.catalog.prices(listed_as) };
        if remembered.len() >= REMEMBERED_NAMES {
            remembered.clear();
        }
        remembered.insert(name.to_owned(), known.clone());
        known
    }
}

impl CustomModel {
    fn check(&self, catalog: &Catalog) -> Result<(), String> {
        let listing = catalog.find(self.same_as.as_deref().unwrap_or(&self.name));
        let window = self.context_window.or(listing.map(|listing| Tokens(listing.window)));
        let marks = [Some(Tokens::ZERO), self.onset, self.danger_zone, window];
        let problem = if self.same_as.is_some() && listing.is_none() {
            "same_as names no model in the catalog; give context_window instead"
        } else if window.is_none() {
            "it isn't in the catalog, so it needs context_window or same_as"
        } else if !marks.iter().flatten().is_sorted_by(|a, b| a < b) {
            "onset, danger_zone and context_window must be above 0 and rise in that order"
        } else {
            return Ok(());
        };
        Err(format!("model {:?}: {problem}", self.name))
    }
}
