// The address holds all that chooses what is shown, so any page can be shared or come back to.

const LAST_FLEET = "rotwatch.fleet";

/** A list repeats its name, and what is absent is left out. */
export const queryString = (parameters) =>
  new URLSearchParams(
    Object.entries(parameters).flatMap(([name, values]) =>
      [values].flat().filter((value) => value != null).map((value) => [name, value]),
    ),
  ).toString();

/** The page's parameters. `label` is a list. */
export function readAddress() {
  const [path, query] = location.hash.split(/\?(.*)/s);
  const given = new URLSearchParams(query);
  return { isAgent: path === "#/agent", address: { ...Object.fromEntries(given), label: given.getAll("label") } };
}

export const fleetLink = (parameters) => `#/?${queryString(parameters)}`;
export const agentLink = (parameters) => `#/agent?${queryString(parameters)}`;
export const sessionLink = (row) => agentLink({ id: row.agent_id, session: row.session_id ?? "" });

export const rememberFleet = () => sessionStorage.setItem(LAST_FLEET, location.hash || "#/");
export const lastFleetLink = () => sessionStorage.getItem(LAST_FLEET) ?? "#/";
