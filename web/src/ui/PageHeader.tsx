import { ChevronRight } from "lucide-react";
import type { ReactNode } from "react";
import { Link } from "wouter";

type Props = { title: string; parent?: [label: string, link: string]; badge?: ReactNode; children?: ReactNode };

export function PageHeader({ title, parent, badge, children }: Props) {
  return (
    <header className="page-header">
      <title>{`${title} · Wakeline`}</title>
      <div className="page-title flex-row">
        {parent && (
          <>
            <Link href={parent[1]}>{parent[0]}</Link>
            <ChevronRight />
          </>
        )}
        <h1 dir="auto" title={title}>
          {title}
        </h1>
        {badge}
      </div>
      {children && <div className="flex-row wrap">{children}</div>}
    </header>
  );
}
