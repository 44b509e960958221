//! From a model's name to its window, its curve and its prices.

mod catalog;
mod limit;
mod lookups;
mod name;
pub mod prices;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::event::LlmCall;
use crate::domain::labels::Labels;
use crate::domain::report::{LimitSource, WindowSource};
use crate::domain::units::Tokens;
use crate::scoring::harness::Harness;
use crate::scoring::settings::{Share, UnknownModel};
use catalog::{Catalog, Profile};
pub use limit::Lesson;
use limit::LimitClues;
use lookups::Lookups;
use prices::{OwnRates, Prices};

/// Bounds the memory that a flood of made-up names can take.
const REMEMBERED_NAMES: usize = 4096;
/// A curve still holds for a window this much larger than the round figure it was drawn for.
const CURVE_SLACK: f64 = 1.1;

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
    pub prices: Option<OwnRates>,
}

/// Of two summed counts in a row, the second is within this factor of the first.
const SPIKES_DIFFER: f64 = 1.5;

/// What a session's calls have said about its model.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ModelClues {
    pub name: Option<String>,
    stated_window: Option<Tokens>,
    hub_window: Option<Tokens>,
    /// The latest successful call that was larger than the window or the limit that we believed in.
    disproof: Tokens,
    /// The one before it, in case that call turns out to be a spike.
    #[serde(default)]
    earlier_disproof: Tokens,
    #[serde(default)]
    limit: LimitClues,
    /// Those of the model before this one, in case the session goes back to it.
    #[serde(default)]
    previous: Option<Box<ModelClues>>,
    /// What they come to with no budget, and its prices. Every event needs them.
    #[serde(skip)]
    resolved: OnceLock<(Model, Option<Arc<Prices>>)>,
}

impl ModelClues {
    /// A copy that may be changed, or used with other models.
    pub fn unresolved(&self) -> Self {
        Self { resolved: OnceLock::new(), ..self.clone() }
    }

    /// The clues once calls name this model.
    fn renamed(&self, name: &str) -> Self {
        let is_named = |clues: &&Self| clues.name.as_deref().is_some_and(|own| same(own, name));
        if is_named(&self) {
            return Self { name: Some(name.into()), ..self.unresolved() };
        }
        let afresh = || Self { limit: self.limit.for_another_model(), ..Self::default() };
        let kept = self.previous.as_deref().filter(is_named).map_or_else(afresh, Self::unresolved);
        let previous = self.name.is_some().then(|| Box::new(Self { previous: None, ..self.unresolved() }));
        Self { name: Some(name.into()), previous, ..kept }
    }

    /// These clues with the harness that `labels` name, if that is news.
    pub fn labelled(&self, labels: &Labels) -> Option<Self> {
        Some(Self { limit: self.limit.labelled(labels)?, ..self.unresolved() })
    }

    /// Whether `name` is another model than the one that holds the context.
    pub fn is_another(&self, name: Option<&str>) -> bool {
        self.name.as_deref().zip(name).is_some_and(|(own, name)| !same(own, name))
    }

    /// The harness's own window for this model, and whether that is a guess.
    fn harness_window(&self) -> Option<(Tokens, bool)> {
        let name = self.name.as_deref().filter(|name| !name::Name::parse(name).million)?;
        let row =
            self.limit.harness()?.window(self.limit.harness_version.as_deref(), |model| same(model, name))?;
        Some((row.window, row.guess))
    }

    /// A limit that has just been seen outweighs any larger call before it.
    fn trust(&mut self, limit: Tokens) {
        self.disproof = self.disproof.min(limit);
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Model {
    pub profile: Option<&'static str>,
    pub window: Tokens,
    pub source: WindowSource,
    /// The size that the agent can really reach, and why that is less than the window, if it is.
    pub limit: Tokens,
    pub limit_source: Option<LimitSource>,
    pub harness: Option<&'static Harness>,
    pub curve: Curve,
}

impl Model {
    pub fn limit_is_a_guess(&self) -> bool {
        LimitSource::is_a_guess(self.limit_source, self.source)
    }

    /// Whether a call past the limit is sure to fail. Otherwise something makes room for it, or may.
    pub fn fails_past_limit(&self) -> bool {
        use LimitSource::*;
        !self.limit_is_a_guess() && !matches!(self.limit_source, Some(Harness | Compaction | Truncation))
    }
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
    pub lookups: Lookups,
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
        Ok(Self {
            catalog,
            custom,
            unknown,
            known: Mutex::default(),
            lookups: Lookups::default(),
            window_flag: None,
        })
    }

    /// The user's own prices for a model, or else the list prices of it or of the one that it is `same_as`.
    pub fn prices(&self, name: &str) -> Option<Arc<Prices>> {
        self.know(name).prices
    }

    /// `prices` for a session's own model, without a look-up.
    pub fn prices_for<'a>(&self, clues: &'a ModelClues) -> Option<&'a Prices> {
        self.resolved(clues).1.as_deref()
    }

    fn resolved<'a>(&self, clues: &'a ModelClues) -> &'a (Model, Option<Arc<Prices>>) {
        let prices = || clues.name.as_deref().and_then(|name| self.prices(name));
        clues.resolved.get_or_init(|| (self.work_out(clues, None), prices()))
    }

    /// The clues after `call`, if it changes them.
    pub fn update(&self, old: &ModelClues, call: &LlmCall) -> Option<ModelClues> {
        // A fallback model that never answered says nothing of the one that holds the context.
        if call.error.is_some() && !call.overflowed() && old.name.is_some() {
            return None;
        }
        let mut clues = Cow::Borrowed(old);
        if let Some(name) = call.model.as_ref().filter(|_| call.model != old.name) {
            clues = Cow::Owned(old.renamed(name));
        }
        if call.context_window.is_some() && call.context_window != clues.stated_window {
            clues = Cow::Owned(ModelClues { stated_window: call.context_window, ..clues.unresolved() });
        }
        if let Some(named) = call.limit_tokens.filter(|_| call.overflowed()) {
            let mut refused = clues.unresolved();
            refused.limit.refused_at = Some(named);
            refused.trust(named);
            clues = Cow::Owned(refused);
        }
        if let (Some(name), None) = (&clues.name, clues.hub_window)
            && self.resolve(&clues, None).source == WindowSource::Assumed
            && let Some(window) = self.lookups.window(name)
        {
            clues = Cow::Owned(ModelClues { hub_window: Some(window), ..clues.unresolved() });
        }
        if let Some(limit) = clues.limit.reserving(call, self.resolve(&clues, None).window) {
            clues = Cow::Owned(ModelClues { limit, ..clues.unresolved() });
        }
        let (size, believed) = (call.usage.input_tokens, self.resolve(&clues, None));
        if call.gives_size() && size > believed.limit.max(clues.disproof) {
            // A window that someone stated stands, and needs no record of every larger call.
            let disproved =
                ModelClues { disproof: size, earlier_disproof: clues.disproof, ..clues.unresolved() };
            if self.resolve(&disproved, None).limit != believed.limit {
                clues = Cow::Owned(disproved);
            }
        }
        if let Cow::Owned(changed) = clues { Some(changed) } else { None }
    }

    /// The clues after `lesson`, if it changes them.
    pub fn learn(&self, old: &ModelClues, lesson: Lesson) -> Option<ModelClues> {
        let mut clues = old.unresolved();
        match lesson {
            Lesson::Spike(size) if (old.disproof..=old.disproof.times(SPIKES_DIFFER)).contains(&size) => {
                clues.disproof = old.earlier_disproof
            }
            Lesson::Spike(_) => {}
            Lesson::Cut(size) => {
                clues.limit.cut(size);
                clues.trust(size);
            }
            Lesson::Compacted { sent, reached, forced } => {
                if let Some(limit) =
                    clues.limit.compacted(sent, reached, forced, self.resolve(old, None).limit)
                {
                    clues.trust(limit);
                }
            }
        }
        (clues.limit != old.limit || clues.disproof != old.disproof).then_some(clues)
    }

    /// Whether only a look-up could give this name a window.
    pub fn lacks_window(&self, name: &str) -> bool {
        let Known { custom, listing, .. } = self.know(name);
        let own = custom.and_then(|position| self.custom[position].context_window);
        self.window_flag.or(own).is_none() && listing.is_none()
    }

    pub fn resolve(&self, clues: &ModelClues, budget: Option<Tokens>) -> Model {
        let model = self.resolved(clues).0;
        let binds = |budget: &Tokens| *budget < model.window || model.source.is_a_guess();
        budget.filter(binds).map_or(model, |budget| self.work_out(clues, Some(budget)))
    }

    fn work_out(&self, clues: &ModelClues, budget: Option<Tokens>) -> Model {
        let known = clues.name.as_deref().map(|name| self.know(name)).unwrap_or_default();
        let custom = known.custom.map(|position| &self.custom[position]);
        let harness = clues.limit.harness();
        let given = [
            (self.window_flag, WindowSource::Flag),
            (clues.stated_window, WindowSource::Event),
            (custom.and_then(|custom| custom.context_window), WindowSource::Config),
        ];
        let given = given.into_iter().find_map(|(window, source)| Some((window?, source)));
        let (mut window, mut source) = given.unwrap_or_else(|| self.find_window(clues, &known));

        // An input limit already leaves room for the reply. A larger window than that is the whole one.
        let is_shared = known
            .listing
            .or(known.predecessor)
            .is_none_or(|listing| !listing.input_limit || window.0 > listing.window);
        // In a harness's events, the window is the harness's own word, which it then compacts short of.
        let is_outright = given.is_some() && !(source == WindowSource::Event && harness.is_some());
        let mut lowest =
            clues.limit.lowest(limit::Window { tokens: window, is_shared, is_outright }, clues.disproof);
        if let Some(budget) = budget {
            lowest =
                lowest.filter(|(limit, why)| *limit < budget && !LimitSource::is_a_guess(Some(*why), source));
            (window, source) = (budget, WindowSource::Policy);
        }
        let profile = known.listing.and_then(|listing| listing.profile);
        Model {
            profile: profile.map(|profile| profile.name.as_str()),
            window,
            source,
            limit: lowest.map_or(window, |(limit, _)| limit),
            limit_source: lowest.map(|(_, source)| source),
            harness,
            curve: self.curve(window, source, profile, custom),
        }
    }

    /// The window, where nobody has given one.
    fn find_window(&self, clues: &ModelClues, known: &Known) -> (Tokens, WindowSource) {
        let listed = known.listing.map(|listing| (Tokens(listing.window), WindowSource::Catalog));
        let listed = listed.or(clues.hub_window.map(|window| (window, WindowSource::Hub)));
        let by_harness = clues.harness_window().and_then(|(window, is_a_guess)| {
            // A session that ran past the point of compaction may have been given more.
            let ran_past = clues.limit.is_past_harness(window, clues.disproof);
            let source = match listed {
                Some((own, _)) if own <= window => return None,
                Some(_) if !is_a_guess && !ran_past => WindowSource::Harness,
                _ => WindowSource::Assumed,
            };
            Some((window, source))
        });
        let refused = clues.limit.refused_at.map(|window| (window, WindowSource::Refusal));
        let guess = known.predecessor.map_or(self.unknown.window, |listing| Tokens(listing.window));
        let candidates = [refused, by_harness, listed.or(Some((guess, WindowSource::Assumed)))];
        let standing = candidates.into_iter().flatten().find(|(window, _)| *window >= clues.disproof);
        standing.unwrap_or((clues.disproof.times(2.0), WindowSource::Assumed))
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
        let listed = self.catalog.prices(listed_as);
        // `check` has refused any that are out of range.
        let own = custom.and_then(|position| self.custom[position].prices);
        let own = own.and_then(|own| own.prices(listed.as_deref()).ok()).map(Arc::new);
        let known = Known { custom, listing, predecessor, prices: own.or(listed) };
        if remembered.len() >= REMEMBERED_NAMES {
            remembered.clear();
        }
        remembered.insert(name.to_owned(), known.clone());
        known
    }
}

impl CustomModel {
    fn check(&self, catalog: &Catalog) -> Result<(), String> {
        let listed_as = self.same_as.as_deref().unwrap_or(&self.name);
        let listing = catalog.find(listed_as);
        let prices = self.prices.map(|own| own.prices(catalog.prices(listed_as).as_deref()));
        let window = self.context_window.or(listing.map(|listing| Tokens(listing.window)));
        let marks = [Some(Tokens::ZERO), self.onset, self.danger_zone, window];
        let problem = if self.same_as.is_some() && listing.is_none() {
            "same_as names no model in the catalog; give context_window instead"
        } else if let Some(Err(problem)) = prices {
            problem
        } else if window.is_none() && prices.is_none() {
            "it isn't in the catalog, so it needs context_window or same_as"
        } else if !marks.iter().flatten().is_sorted_by(|a, b| a < b) {
            "onset, danger_zone and context_window must be above 0 and rise in that order"
        } else {
            return Ok(());
        };
        Err(format!("model {:?}: {problem}", self.name))
    }
}
