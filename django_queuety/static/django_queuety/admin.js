// Keeps a run's or a step's page up to date, and asks before what cannot be undone. Every page works without it.
"use strict";
{
    const AFTER_FAILURE_MS = 6000;
    // What the user has changed, and the CSRF token, which is salted anew for each response.
    const isLeftAlone = (node) => node.matches("textarea, input:not([type=hidden]), [name=csrfmiddlewaretoken]");

    // Two nodes stand for the same thing only if this agrees, so that a button never turns into another.
    function identity(node) {
        const names = ["id", "data-key", "action", "formaction", "href", "name"];
        return [node.nodeName, ...names.map((name) => node.getAttribute?.(name))].join();
    }

    // Changes only what differs, which keeps the focus, the selection, ticked boxes and open tracebacks.
    function patch(node, fresh) {
        if (node.nodeType !== Node.ELEMENT_NODE) {
            if (node.nodeValue !== fresh.nodeValue) {
                node.nodeValue = fresh.nodeValue;
            }
            return;
        }
        if (isLeftAlone(node)) {
            return;
        }
        for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
            const value = fresh.getAttribute(name);
            if (name !== "open" && value !== node.getAttribute(name)) {
                value === null ? node.removeAttribute(name) : node.setAttribute(name, value);
            }
        }
        patchChildren(node, fresh);
    }

    function patchChildren(node, fresh) {
        let next = node.firstChild;
        const wanted = [...fresh.childNodes];
        for (const [position, child] of wanted.entries()) {
            // An element may be further on. Text is matched only in place, or it would carry elements away with it.
            let known = next;
            while (known && identity(known) !== identity(child)) {
                known = child.nodeType === Node.ELEMENT_NODE && !isWanted(known, wanted, position) && known.nextSibling;
            }
            if (!known) {
                node.insertBefore(child, next);
                continue;
            }
            while (next !== known) {
                next = removed(next);
            }
            next = known.nextSibling;
            patch(known, child);
        }
        while (next) {
            next = removed(next);
        }
    }

    function isWanted(node, wanted, from) {
        const own = identity(node);
        return node.nodeType === Node.ELEMENT_NODE && wanted.slice(from).some((other) => identity(other) === own);
    }

    // Gives the node after it. An answer to a wait that is over must be neither lost nor sent to the next wait.
    function removed(node) {
        const [next, payload] = [node.nextSibling, node.querySelector?.("textarea")?.value];
        if (payload) {
            showUnsent(payload);
        }
        node.remove();
        return next;
    }

    function showUnsent(payload) {
        const unsent = document.getElementById("q-unsent");
        unsent.querySelector("pre").textContent = payload;
        unsent.hidden = false;
        keepDraft(null);
    }

    // A typed payload stays in this tab until it is sent, since a login in between would lose it.
    const draftKey = () => `queuety-payload:${document.getElementById("q-live").dataset.address}`;

    function keepDraft(draft) {
        try {
            sessionStorage.removeItem(draftKey());
            if (draft?.payload) {
                sessionStorage.setItem(draftKey(), JSON.stringify(draft));
            }
        } catch {
            // The storage is full or switched off.
        }
    }

    function keptDraft() {
        try {
            return JSON.parse(sessionStorage.getItem(draftKey()));
        } catch {
            return null;
        }
    }

    function restoreDraft() {
        const [draft, field] = [keptDraft(), document.getElementById("q-payload")];
        if (!draft || document.querySelector(".q-sent")) {
            keepDraft(null);
        } else if (field?.form.id === draft.wait) {
            field.value ||= draft.payload;
        } else {
            showUnsent(draft.payload);
        }
    }

    if (document.getElementById("q-unsent")) {
        restoreDraft();
        document.addEventListener("input", ({target}) => {
            if (target.id === "q-payload") {
                keepDraft({wait: target.form.id, payload: target.value});
            }
        });
    }

    // Back then fetches a page that answered a form, such as a bulk action's question, and posts nothing again.
    history.replaceState(history.state, "");

    // Returns whether the run still exists.
    async function refresh(page) {
        // A redirect leads to the login page.
        const response = await fetch(page.dataset.address + location.search, {redirect: "error"});
        if (response.status === 404) {
            return false;
        }
        if (!response.ok) {
            throw new Error(response.statusText);
        }
        patch(page, new DOMParser().parseFromString(await response.text(), "text/html").getElementById(page.id));
        return true;
    }

    async function follow(page) {
        const warning = document.getElementById("q-stale");
        for (let exists = true; exists;) {
            const pause = warning.hidden ? Number(page.dataset.refreshMs) : AFTER_FAILURE_MS;
            await new Promise((resolve) => setTimeout(resolve, pause));
            try {
                exists = document.hidden || await refresh(page);
                warning.hidden = true;
            } catch {
                warning.hidden = false;
            }
        }
        document.getElementById("q-gone").hidden = false;
        page.querySelectorAll(".q-button, .q-action, .q-tools, .q-live").forEach((control) => control.remove());
    }

    // A second click would abandon the first request, and with it the message that says what was done.
    let isSubmitting = false;
    window.addEventListener("pageshow", () => { isSubmitting = false; });
    document.addEventListener("submit", (event) => {
        const form = event.target;
        if (form.method !== "post" || !form.closest(".q-page")) {
            return;
        }
        if (isSubmitting || (form.dataset.confirm && !confirm(form.dataset.confirm))) {
            event.preventDefault();
        } else {
            isSubmitting = true;
            setTimeout(() => { isSubmitting = false; }, AFTER_FAILURE_MS);
        }
    });

    const page = document.querySelector("#q-live[data-refresh-ms]");
    if (page) {
        follow(page);
    }
}
