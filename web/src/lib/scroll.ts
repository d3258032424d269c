import { type RefObject, useEffect, useState } from "react";

const BOTTOM_THRESHOLD_PX = 40;

/** Keeps `scroller` at the bottom as its content grows. Scrolling up stops this; reaching the bottom resumes it. */
export function useStickToBottom(scroller: RefObject<HTMLElement | null>, enabled = true) {
  useEffect(() => {
    const container = scroller.current;
    if (!enabled || !container?.firstElementChild) return;
    let isFollowing = true;
    let previousTop = container.scrollTop;
    const onScroll = () => {
      isFollowing =
        container.scrollHeight - container.scrollTop - container.clientHeight < BOTTOM_THRESHOLD_PX ||
        (isFollowing && container.scrollTop >= previousTop);
      previousTop = container.scrollTop;
    };
    // Stop following when the user expands an element, so that it stays in view.
    const onOpen = (event: Event) => {
      isFollowing &&= !(event.target as Element).closest(".row, summary");
    };
    const resizeObserver = new ResizeObserver(() => isFollowing && container.scrollTo({ top: container.scrollHeight }));
    resizeObserver.observe(container.firstElementChild);
    container.addEventListener("scroll", onScroll, { passive: true });
    container.addEventListener("click", onOpen);
    return () => {
      resizeObserver.disconnect();
      container.removeEventListener("scroll", onScroll);
      container.removeEventListener("click", onOpen);
    };
  }, [scroller, enabled]);
}

/** Returns true from the first time that `element` enters the viewport. */
export function useHasBeenVisible(element: RefObject<HTMLElement | null>): boolean {
  const [hasBeenVisible, setHasBeenVisible] = useState(false);
  useEffect(() => {
    if (hasBeenVisible || !element.current) return;
    const observer = new IntersectionObserver((entries) =>
      setHasBeenVisible(entries.some((entry) => entry.isIntersecting)),
    );
    observer.observe(element.current);
    return () => observer.disconnect();
  }, [element, hasBeenVisible]);
  return hasBeenVisible;
}
