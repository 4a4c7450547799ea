// Keeps a live run's page up to date, and asks before what cannot be undone. Every page works without it.
"use strict";
{
    const REFRESH_MS = 1500;
    const shown = new WeakMap();
    let pointerIsDown = false;

    // The CSRF token is salted anew for each response.
    const fingerprint = (region) => region.innerHTML.replace(/name="csrfmiddlewaretoken" value="\w+"/g, "");

    function isInUse(region) {
        // A payload that is being written must keep the token of the wait that it was written for.
        const typing = [...region.querySelectorAll("textarea")].some(
            (field) => field.value || field === document.activeElement,
        );
        const selection = document.getSelection();
        return typing || (!selection.isCollapsed && selection.containsNode(region, true));
    }

    function replace(region, fresh) {
        const focusable = (root) => [...root.querySelectorAll("a, summary")];
        const focused = focusable(region).indexOf(document.activeElement);
        shown.set(fresh, fingerprint(fresh));
        for (const details of region.querySelectorAll("details[open][id]")) {
            fresh.querySelector(`#${details.id}`)?.setAttribute("open", "");
        }
        region.replaceWith(fresh);
        focusable(fresh)[focused]?.focus({preventScroll: true});
    }

    // Returns whether there is more to come.
    async function refresh(page) {
        // A redirect leads to the login page.
        const response = await fetch(page.dataset.live + location.search, {redirect: "error"});
        if (!response.ok) {
            throw new Error(response.statusText);
        }
        const latest = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("q-run");
        let behind = false;
        for (const region of page.querySelectorAll("[data-region]")) {
            const fresh = latest.querySelector(`[data-region="${region.dataset.region}"]`);
            if (fingerprint(fresh) === shown.get(region)) {
                continue;
            }
            if (pointerIsDown || isInUse(region)) {
                behind = true;
            } else {
                replace(region, fresh);
            }
        }
        return behind || "live" in latest.dataset;
    }

    async function follow(page) {
        const warning = document.getElementById("q-stale");
        page.querySelectorAll("[data-region]").forEach((region) => shown.set(region, fingerprint(region)));
        for (let live = true; live;) {
            await new Promise((resolve) => setTimeout(resolve, warning.hidden ? REFRESH_MS : REFRESH_MS * 4));
            try {
                live = document.hidden || await refresh(page);
                warning.hidden = true;
            } catch {
                warning.hidden = false;
            }
        }
    }

    // Replacing a link between the press and the release would swallow the click.
    for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
        document.addEventListener(type, () => { pointerIsDown = type === "pointerdown"; });
    }

    document.addEventListener("submit", (event) => {
        const question = event.target.dataset.confirm;
        if (question && !confirm(question)) {
            event.preventDefault();
        }
    });

    const page = document.querySelector("#q-run[data-live]");
    if (page) {
        follow(page);
    }
}
