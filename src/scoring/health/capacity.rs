//! Size and fatigue, scored as context-rot-detection 0.1.3 scores them.

use crate::domain::report::{Accuracy, Capacity, Level};
use crate::domain::units::Tokens;
use crate::scoring::models::Curve;
use crate::scoring::settings;

/// The order of the arithmetic matters: a half rounds up, and some scores land on one.
pub fn measure(
    tokens: Tokens,
    tool_calls: u32,
    minutes: f64,
    curve: &Curve,
    rules: &settings::Capacity,
) -> Capacity {
    let past_onset = (tokens - curve.onset).get() / (curve.window - curve.onset).get().max(1.0);
    let depth = *rules.curve_depth;
    let quality = (1.0 - depth * past_onset.powf(rules.curve_exponent)).max(floor(depth));
    let retrieval =
        (curve.base_accuracy * quality - curve.middle_loss * past_onset).max(*rules.least_retrieval);

    let burden = passed(rules.tool_calls, |bound| tool_calls > bound);
    let length = passed(rules.minutes, |bound| minutes > bound);
    let utilization = tokens.get() / curve.window.get();
    let grounded = retrieval - rules.tool_penalties[burden];
    let score = rules.utilization_weight * quality
        + rules.retrieval_weight * retrieval
        + rules.tool_points[burden]
        + rules.minute_points[length];
    Capacity {
        score: score.round().min(100.0) as u8,
        retrieval_accuracy: Accuracy::ALL[passed(rules.retrieval, |bound| retrieval <= bound)],
        middle_content_risk: Level::ALL[passed(rules.middle_risk, |bound| utilization >= bound)],
        hallucination_risk: Level::ALL[passed(rules.hallucination, |bound| grounded <= bound)],
        tool_call_burden: Level::ALL[burden],
        session_length_risk: Level::ALL[length],
    }
}

/// 1 − 0.8 is just under 0.2 in floating point, which would move scores that land on a half.
fn floor(depth: f64) -> f64 {
    crate::domain::units::round(1.0 - depth, 12)
}

fn passed<T: Copy>(bounds: [T; 3], passes: impl Fn(T) -> bool) -> usize {
    bounds.into_iter().filter(|bound| passes(*bound)).count()
}
