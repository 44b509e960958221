//! A value that knows whether it needs storing.

#[derive(Debug, Clone, Default)]
pub struct Tracked<T> {
    value: T,
    changed: bool,
}

impl<T> Tracked<T> {
    pub fn stored(value: T) -> Self {
        Self { value, changed: false }
    }

    pub fn changed(value: T) -> Self {
        Self { value, changed: true }
    }

    pub fn edit(&mut self) -> &mut T {
        self.changed = true;
        &mut self.value
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    /// The value, if it has changed since this was last called.
    pub fn take_change(&mut self) -> Option<&T> {
        std::mem::take(&mut self.changed).then_some(&self.value)
    }
}

impl<T> std::ops::Deref for Tracked<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.value
    }
}
