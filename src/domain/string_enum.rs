//! Enums that are a snake_case string in every format, since Avro's own enums can't grow safely.

/// Gives an enum strum's conversions, and makes serde use them.
macro_rules! string_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($variants:tt)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray, schemars::JsonSchema)]
        #[serde(into = "&'static str", try_from = "String")]
        #[strum(serialize_all = "snake_case", ascii_case_insensitive)]
        #[strum(parse_err_ty = String, parse_err_fn = Self::expected)]
        pub enum $name { $($variants)+ }

        impl $name {
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            pub fn as_str(self) -> &'static str {
                self.into()
            }

            fn expected(_found: &str) -> String {
                let names = Vec::from_iter(Self::ALL.iter().map(|variant| variant.as_str()));
                format!("expected one of {}", names.join(", "))
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;
            fn try_from(name: String) -> Result<Self, String> {
                name.trim().parse().map_err(|why| format!("{why}, found {name:?}"))
            }
        }
    };
}
pub(crate) use string_enum;
